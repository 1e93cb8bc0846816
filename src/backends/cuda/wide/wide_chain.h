#pragma once

#include "backends/cuda/device_model.h"
#include "backends/cuda/experts/router.h"
#include "backends/cuda/prefill/prefill_chain.h"
#include "backends/cuda/products/wide_product.h"

namespace quern::cuda {

// Takes one token of each of many sequences through a model, a kernel at a time, to the bits that the decode kernel
// would give. It owns what lies between the kernels.
class WideChain {
 public:
  static constexpr int kMaxTokens = 2 * kMaxWideTokens;

  WideChain(const Queue& queue, Arena& arena, const DeviceModel& model, int max_tokens);

  // The batch's residual stream and rotations are ready.
  void run(const Launch& launch, const Batch& batch, std::span<const TokenSlot> slots, float* logits,
           int logits_stride) const;
  // Does what `prefill` would for short prompts, which have too few tokens to keep its products busy.
  void run_prompts(const Launch& launch, const Batch& batch, const PrefillChain& prefill,
                   std::span<const AttentionTask> tasks) const;

 private:
  // The last stage's results go to `rows`.
  void run_stages(const Launch& launch, const Batch& batch, std::span<const Stage> stages,
                  const std::function<void(const Attention&)>& attend, float* rows, int stride) const;
  [[nodiscard]] WideProduct wide_product(const Product& product, int tokens, const SortedChoices& sorted) const;

  const DeviceModel& model_;
  bool is_hopper_;
  Router router_;
  WideInputs* inputs_ = nullptr;
  float2* sums_ = nullptr;
  float* squares_ = nullptr;
  float* splits_ = nullptr;
  float *results_ = nullptr, *attended_ = nullptr;  // rows that a product writes, and that attention does
  int rows_stride_ = 0;
};

}  // namespace quern::cuda
