// The calls of row_operations.h, as dispatches.
#pragma once

#include "backends/metal/encoder.h"
#include "backends/row_operations.h"

namespace quern::metal {

// With ids, this is get_rows.
void dequantize(Encoder& encoder, const Blocks& blocks, const std::optional<ConstTensor>& ids, const Tensor& out);
void copy(Encoder& encoder, const ConstTensor& x, const Tensor& out);
void encode(Encoder& encoder, const ElementwiseCall& call);
void encode(Encoder& encoder, const ScoresCall& call);
void encode(Encoder& encoder, const NormCall& call);
void encode(Encoder& encoder, const TopKCall& call);
void encode(Encoder& encoder, const RopeCall& call);

// RoPE's frequencies, in the GPU's memory.
class Rotation {
 public:
  Rotation(Gpu& gpu, const Rope& rope);

  // Takes the frequency factors and the magnitude from the call's options, and nothing else.
  void encode(Encoder& encoder, const RopeCall& call) const;

 private:
  int64_t pairs_;
  RopeLayout layout_;
  std::shared_ptr<std::byte> turns_;
};

}  // namespace quern::metal
