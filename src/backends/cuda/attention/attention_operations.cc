#include "backends/operations.h"
#include "quern/error.h"

namespace quern::cuda {

const AttentionOperations& attention_operations() {
  throw Error("this backend has no stand-alone attention operations");
}

}  // namespace quern::cuda
