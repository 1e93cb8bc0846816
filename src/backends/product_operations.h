// Stand-alone products, as a backend sees them. Arguments have been checked, and outputs aren't empty, though rows of
// inputs may be. Every tensor has four dimensions, with leading ones added.
#pragma once

#include "quern/products.h"

namespace quern {

// For weights [a, b, rows, columns].
struct MatmulCall {
  ConstTensor x;          // [multiple of a, multiple of b, tokens, columns]
  MatmulOptions options;  // the bias is [1, a, b, rows], with strides of 0 where it broadcasts
  Tensor out;
};

// For weights [1, experts, rows, columns].
struct ExpertCall {
  ConstTensor x;          // [1, tokens, slots, columns], with a stride of 0 where slots share an input
  ConstTensor ids;        // [1, 1, tokens, slots]; on the host, they are in range
  MatmulOptions options;  // the bias is [1, 1, experts, rows]
  Tensor out;
};

// Any number of threads and streams may use it at once.
class PackedWeights {
 public:
  virtual ~PackedWeights() = default;

  [[nodiscard]] virtual size_t bytes() const = 0;
  virtual void matmul(const MatmulCall& call, Stream stream) const = 0;
  virtual void expert_matmul(const ExpertCall& call, Stream stream) const = 0;
};

class ProductOperations {
 public:
  virtual ~ProductOperations() = default;

  // The blocks are on the host or on the device, and may be empty.
  [[nodiscard]] virtual std::shared_ptr<const PackedWeights> pack(const Blocks& blocks, Device device,
                                                                  Stream stream) const = 0;
};

}  // namespace quern
