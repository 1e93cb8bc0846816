#pragma once

#include "backends/row_operations.h"

namespace quern::cuda {

// Each method is defined beside its kernels.
class CudaRows final : public RowOperations {
 public:
  void dequantize(const Blocks& blocks, const Tensor& out, Stream stream) const override;
  void get_rows(const Blocks& table, const ConstTensor& ids, const Tensor& out, Stream stream) const override;
  void elementwise(const ElementwiseCall& call, Stream stream) const override;
  void scores(const ScoresCall& call, Stream stream) const override;
  void norm(const NormCall& call, Stream stream) const override;
  void rope(const RopeCall& call, Stream stream) const override;
  void copy(const ConstTensor& x, const Tensor& out, Stream stream) const override;
  void top_k(const TopKCall& call, Stream stream) const override;
};

}  // namespace quern::cuda
