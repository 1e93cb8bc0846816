#include <fmt/core.h>

#include <algorithm>

#include "backends/cuda/experts/sort.h"
#include "backends/cuda/prefill/prefill.h"
#include "backends/cuda/products/caller.h"
#include "backends/cuda/products/wide_product.h"
#include "backends/cuda/tiles/pack.h"
#include "backends/operations.h"
#include "quern/error.h"

namespace quern::cuda {
namespace {

// Tokens, with their padding, are counted in an int.
constexpr int64_t kMaxSlots = int64_t{1} << 30;

// Whether splitting the columns gains more than the prefill kernel's efficiency, for this many tokens for each matrix.
bool is_worth_splitting(const Launch& launch, int tokens, int64_t row_tiles) {
  const int64_t warps = row_tiles * divide_up(tokens, Operands::kBlockTokens);
  return tokens <= Operands::kBlockTokens / 2 || warps < int64_t{4} * launch.multiprocessors();
}

void require_few_enough(const char* operation, int64_t slots) {
  if (slots > kMaxSlots)
    throw Error(fmt::format("{}: {} tokens, with padding, are more than CUDA's limit of 2^30", operation, slots));
}

class DeviceWeights final : public PackedWeights {
 public:
  DeviceWeights(const Blocks& blocks, Device device, Stream stream)
      : device_(device), shape_(blocks.shape), arena_(static_cast<cudaStream_t>(stream.handle)) {
    if (shape_[0] * shape_[1] * shape_[2] == 0) return;
    const Launch launch(device, stream);
    Packer packer(arena_);
    matrix_ = packer.pack(blocks);
    check(cudaStreamSynchronize(launch.stream()), "repacking weights");
  }

  [[nodiscard]] size_t bytes() const override { return arena_.bytes(); }

  void matmul(const MatmulCall& call, Stream stream) const override {
    const Launch launch(device_, stream);
    CallerProduct product = describe(call.x, call.options, call.out);
    const int64_t all_tokens = call.out.shape.elements() / product.rows;
    require_few_enough("matmul", all_tokens);
    const auto tokens = static_cast<int>(all_tokens / product.matrices);
    const bool is_narrow = tokens <= most_narrow_tokens(launch, matrix_);
    const bool is_wide = is_worth_splitting(launch, tokens, int64_t{product.matrices} * matrix_.row_tiles);
    product.block_tokens = is_narrow ? tokens
                           : is_wide ? wide_block_tokens(tokens, launch.is_hopper())
                                     : Operands::kBlockTokens;
    product.block_matrices.run = divide_up(tokens, product.block_tokens);
    product.blocks = product.matrices * product.block_matrices.run;
    product.outer_shares = static_cast<int>(call.out.shape[0] / shape_[0]);
    product.inner_shares = static_cast<int>(call.out.shape[1] / shape_[1]);
    require_few_enough("matmul", product.slots());
    (is_narrow ? multiply_narrow : is_wide ? multiply_wide : multiply_many)(launch, product);
  }

  void expert_matmul(const ExpertCall& call, Stream stream) const override {
    const Launch launch(device_, stream);
    CallerProduct product = describe(call.x, call.options, call.out);
    require_few_enough("expert_matmul", call.ids.shape.elements());
    const auto tokens = static_cast<int>(call.ids.shape.elements());
    product.ids = call.ids;
    // Sorting pays once experts are likely to have several tokens.
    if (tokens <= std::max(8, product.matrices / 2) && most_narrow_tokens(launch, matrix_) > 0) {
      product.blocks = tokens, product.block_tokens = 1;
      return multiply_narrow(launch, product);
    }
    if (product.matrices > kMaxSortedExperts)
      throw Error(fmt::format("expert_matmul: {} experts are more than CUDA's limit of {}", product.matrices,
                              kMaxSortedExperts));
    const bool is_wide = divide_up(tokens, product.matrices) <= kMaxWideExpertTokens;
    SortedChoices sorted = SortedChoices::sized_for(
        tokens, product.matrices,
        is_wide ? wide_expert_tokens(tokens, product.matrices, launch.is_hopper()) : Operands::kBlockTokens);
    const Scratch memory(launch, sorted.size() * sizeof(int));
    sorted = sorted.stored_in(memory.data<int>());
    sort_by_expert(launch, call.ids, product.matrices, sorted);
    product.blocks = sorted.blocks, product.block_tokens = sorted.block_tokens;
    product.block_matrices.table = sorted.experts, product.block_members = sorted.members;
    (is_wide ? multiply_wide : multiply_many)(launch, product);
  }

 private:
  [[nodiscard]] CallerProduct describe(const ConstTensor& x, const MatmulOptions& options, const Tensor& out) const {
    return {.matrix = matrix_,
            .rows = static_cast<int>(shape_[2]),
            .columns = static_cast<int>(shape_[3]),
            .inner_matrices = static_cast<int>(shape_[1]),
            .matrices = static_cast<int>(shape_[0] * shape_[1]),
            .x = x,
            .bias = options.bias.value_or(ConstTensor{}),
            .out = out,
            .accumulate = options.accumulate,
            .has_aligned_input = shape_[3] > 0 && shape_[3] % 4 == 0 && has_aligned_runs(x, 4),
            .has_aligned_output = has_aligned_runs(out, 2)};
  }

  Device device_;
  Shape shape_;
  Arena arena_;
  PackedMatrix matrix_{};
};

class Products final : public ProductOperations {
 public:
  [[nodiscard]] std::shared_ptr<const PackedWeights> pack(const Blocks& blocks, Device device,
                                                          Stream stream) const override {
    return std::make_shared<DeviceWeights>(blocks, device, stream);
  }
};

}  // namespace

const ProductOperations& product_operations() {
  static const Products products;
  return products;
}

}  // namespace quern::cuda
