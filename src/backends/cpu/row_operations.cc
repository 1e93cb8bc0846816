#include "backends/operations.h"
#include "quern/error.h"

namespace quern::cpu {

const RowOperations& row_operations() { throw Error("this backend has no stand-alone row operations"); }

}  // namespace quern::cpu
