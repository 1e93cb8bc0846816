// Products with packed weights. operations.h has the rules that all operations follow.
#pragma once

#include <memory>
#include <optional>

#include "quern/tensor.h"

namespace quern {

class PackedWeights;

// Matrices [..., rows, columns], reordered once into the tiles that a device's kernels read. Copies share the tiles.
class Weights {
 public:
  // The blocks are on the host or on `device`. This waits for the work, so they may be freed afterwards.
  Weights(const Blocks& blocks, Device device, Stream stream = {});

  [[nodiscard]] Format format() const { return format_; }
  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] Device device() const { return device_; }
  // The memory that the tiles take.
  [[nodiscard]] size_t bytes() const;
  [[nodiscard]] const PackedWeights& packed() const { return *packed_; }

 private:
  Format format_;
  Shape shape_;
  Device device_;
  std::shared_ptr<const PackedWeights> packed_;
};

struct MatmulOptions {
  std::optional<ConstTensor> bias;  // [rows], or with the weights' batch dimensions before that
  bool accumulate = false;          // add to the output
};

// out[..., token, row] = weights[..., row, :] . x[..., token, :]
// Each batch dimension of x is a multiple of the weights', so that runs of neighbours share a matrix. A missing
// dimension counts as 1, and x may be a single row.
void matmul(const Weights& weights, const ConstTensor& x, const Tensor& out, const MatmulOptions& options = {},
            Stream stream = {});

// out[token, slot, row] = experts[ids[token, slot], row, :] . x[token, slot, :]
// x may also be [tokens, 1, columns] or [tokens, columns], for one input to all of a token's slots.
void expert_matmul(const Weights& experts, const ConstTensor& x, const ConstTensor& ids, const Tensor& out,
                   const MatmulOptions& options = {}, Stream stream = {});

}  // namespace quern
