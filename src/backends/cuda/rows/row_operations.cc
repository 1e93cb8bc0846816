#include "backends/cuda/rows/row_operations.h"

#include "backends/operations.h"

namespace quern::cuda {

const RowOperations& row_operations() {
  static const CudaRows operations;
  return operations;
}

}  // namespace quern::cuda
