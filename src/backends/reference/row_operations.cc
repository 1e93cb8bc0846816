#include "backends/operations.h"
#include "quern/error.h"

namespace quern::reference {

const RowOperations& row_operations() { throw Error("this backend has no stand-alone row operations"); }

}  // namespace quern::reference
