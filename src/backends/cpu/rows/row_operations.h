#pragma once

#include "backends/cpu/convert.h"
#include "backends/cpu/rows/row_kernels.h"

namespace quern::cpu {

class CpuRows final : public RowOperations {
 public:
  // In dequantize.cc.
  void dequantize(const Blocks& blocks, const Tensor& out, Stream stream) const override;
  void get_rows(const Blocks& table, const ConstTensor& ids, const Tensor& out, Stream stream) const override;
  // In elementwise.cc.
  void elementwise(const ElementwiseCall& call, Stream stream) const override;
  void copy(const ConstTensor& x, const Tensor& out, Stream stream) const override;

  void scores(const ScoresCall& call, Stream stream) const override;
  void norm(const NormCall& call, Stream stream) const override;
  void rope(const RopeCall& call, Stream stream) const override;
  void top_k(const TopKCall& call, Stream stream) const override;

 private:
  const RowKernels& kernels_ = row_kernels_for(chosen_target());
};

// About what an operation on this tensor costs, as SharedPool counts it.
inline int64_t work_on(const ConstTensor& tensor) { return tensor.shape.elements() * int64_t{2 * sizeof(float)}; }

// A run of a tensor as floats: its own memory if that will do, or else `buffer`.
inline std::span<const float> floats_of(const ConstTensor& tensor, int64_t offset, int64_t stride,
                                        std::span<float> buffer) {
  if (tensor.type == DataType::kF32 && stride == 1) {
    return {static_cast<const float*>(tensor.data) + offset, buffer.size()};
  }
  read_floats(tensor, offset, stride, buffer);
  return buffer;
}

// The same for an output, which fill(floats) makes.
template <class Fill>
void fill_floats(const Tensor& tensor, int64_t offset, int64_t stride, std::span<float> buffer, const Fill& fill) {
  if (tensor.type == DataType::kF32 && stride == 1) return fill(static_cast<float*>(tensor.data) + offset);
  fill(buffer.data());
  write_floats(buffer, tensor, offset, stride);
}

}  // namespace quern::cpu
