// A batch's way through experts, for the chains of kernels.
#pragma once

#include <functional>

#include "backends/cuda/experts/sort.h"

namespace quern::cuda {

// Where each token's experts and their weights are, as [token][used].
struct RoutedTokens {
  Routing routing;
  int* ids;
  float* weights;
  SortedChoices sorted;
};

class Router {
 public:
  // block_tokens(choices, experts) gives the size of the sorted blocks.
  using BlockTokens = std::function<int(int, int)>;

  Router(Arena& arena, std::span<const Stage> stages, int max_tokens, BlockTokens block_tokens);

  // The most slots that a batch takes, which is 0 for a model without experts.
  [[nodiscard]] int max_slots() const { return max_slots_; }
  // Chooses each token's experts from its row of scores, and sorts the choices.
  RoutedTokens route(const Launch& launch, Routing routing, const float* scores, int stride, int tokens) const;

 private:
  [[nodiscard]] SortedChoices sized_for(Routing routing, int tokens) const;

  BlockTokens block_tokens_;
  int max_slots_ = 0;
  int *ids_ = nullptr, *sorted_ = nullptr;
  float* weights_ = nullptr;
};

// Adds the weighted results of each token's slots to its residual stream. Both have its stride.
void add_experts(const Launch& launch, const RoutedTokens& routed, const float* results, const Batch& batch, int width);

}  // namespace quern::cuda
