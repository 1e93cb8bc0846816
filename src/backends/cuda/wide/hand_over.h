#pragma once

#include "backends/cuda/experts/router.h"
#include "backends/cuda/products/wide_product.h"

namespace quern::cuda {

// The step between two wide products of a model. It finishes the first, prepares the second's inputs, or both.
struct HandOver {
  int tokens;  // or slots, on the way into experts and between their products
  bool finishes, prepares;
  Product finished, next;
  WideProduct sums, inputs;  // of those two
  // The results, if they are added to or not prepared at once, and the inputs if they aren't finished here.
  float* rows;
  int stride;
  bool is_first;  // so that the rows haven't passed between stages
  RoutedTokens routed;
  float* squares;  // [token][column tile], for an RMS norm
};

void prepare_hand_over();
void hand_over(const Launch& launch, const HandOver& step);

}  // namespace quern::cuda
