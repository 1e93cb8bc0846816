#pragma once

#include "backends/cuda/attention/prefill_attention.h"
#include "backends/cuda/device_model.h"
#include "backends/cuda/experts/router.h"

namespace quern::cuda {

// Takes a batch of many tokens through a model, a kernel at a time, and owns what lies between the kernels.
class PrefillChain {
 public:
  PrefillChain(const Queue& queue, Arena& arena, const DeviceModel& model, int max_tokens);

  [[nodiscard]] std::vector<AttentionTask> tasks_for(std::span<const TokenSlot> slots) const;
  // Runs all stages but the last. The tasks are on the device.
  void run(const Launch& launch, const Batch& batch, std::span<const AttentionTask> tasks) const;
  // One attention stage of that, from rows of projected queries, keys and values.
  void run_attention(const Launch& launch, const Attention& attention, const Batch& batch,
                     std::span<const AttentionTask> tasks, InputRows input, const ProductOutput& output) const;
  // Runs the last stage on the batch's tokens `rows`, which are on the device.
  void write_logits(const Launch& launch, const Batch& batch, std::span<const int> rows, float* logits,
                    int stride) const;

 private:
  const Queue& queue_;
  const DeviceModel& model_;
  Router router_;
  int group_ = 0;             // the most query heads to a KV head
  float* results_ = nullptr;  // of a product that only stores them
  half* queries_ = nullptr;
  // Attention has operands of its own, since it relies on their padding staying zero.
  uint4 *normed_ = nullptr, *attended_ = nullptr, *hidden_ = nullptr;
};

}  // namespace quern::cuda
