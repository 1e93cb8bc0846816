#include "backends/operations.h"
#include "quern/error.h"

namespace quern::cuda {

const ProductOperations& product_operations() { throw Error("this backend has no stand-alone product operations"); }

}  // namespace quern::cuda
