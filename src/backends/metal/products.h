// Packed matrices, and their products as dispatches.
#pragma once

#include "backends/metal/encoder.h"
#include "backends/product_operations.h"

namespace quern::metal {

// Products and attention each have a kernel for a token at a time, and one on simdgroup matrices. Their sums have other
// orders, so the choice must depend on nothing but a sequence itself.
enum class Form { kVectors, kMatrices };

inline Form form_for(int64_t tokens) { return tokens <= 4 ? Form::kVectors : Form::kMatrices; }

// Which expert each pair of a token and a slot takes. Products with the same ids can share it.
struct Routing {
  // Sorts the pairs into `memory`, if the form needs that.
  Routing(Encoder& encoder, const ConstTensor& ids, int64_t experts, Form form, Scratch& memory);

  Form form;
  msl::View ids;
  msl::Address order{}, batches{};
  int64_t batch_count = 0;
};

class Tiles {
 public:
  // The blocks are the GPU's if `are_on_gpu`. This waits for the work.
  Tiles(Gpu& gpu, const Blocks& blocks, bool are_on_gpu, void* queue = nullptr);

  [[nodiscard]] size_t bytes() const { return bytes_; }
  [[nodiscard]] const Shape& shape() const { return shape_; }

  void multiply(Encoder& encoder, const MatmulCall& call, Form form) const;
  void multiply(Encoder& encoder, const ExpertCall& call, const Routing& routing) const;

 private:
  void pack(Encoder& encoder, const Blocks& blocks, int64_t first_tile) const;
  void pack_from_host(Encoder& encoder, const Blocks& blocks) const;
  msl::ProductArguments arguments_for(Encoder& encoder, const ConstTensor& x, const MatmulOptions& options,
                                      const Tensor& out) const;
  void dispatch(Encoder& encoder, const msl::ProductArguments& arguments, Form form, int64_t batches) const;

  const FormatInfo* format_;
  Shape shape_;
  int64_t tile_bytes_ = 0;
  size_t bytes_;
  std::shared_ptr<std::byte> memory_;
};

}  // namespace quern::metal
