// Deals tokens into blocks that each use one expert.
#pragma once

#include "backends/cuda/launch.h"
#include "backends/cuda/stage.h"

namespace quern::cuda {

// The sort counts in shared memory.
constexpr int kMaxSortedExperts = 8192;

// A token's choices are numbered token * choices + choice, and a block's places are its slots.
struct SortedChoices {
  int blocks, block_tokens;
  int* experts;  // of each block, or -1 if it is unused
  int* members;  // the choice in each slot, or -1
  int* slots;    // of each choice

  // With room for any ids.
  static SortedChoices sized_for(int choices, int experts, int block_tokens) {
    const int used = std::min(choices, experts);
    return {used + (choices - used) / block_tokens, block_tokens};
  }

  [[nodiscard]] QUERN_PORTABLE int64_t slot_count() const { return int64_t{blocks} * block_tokens; }
  // The ints that the arrays take.
  [[nodiscard]] size_t size() const { return blocks + 2 * slot_count(); }
  [[nodiscard]] SortedChoices stored_in(int* memory) const {
    return {blocks, block_tokens, memory, memory + blocks, memory + blocks + slot_count()};
  }
};

// Ids are [1, 1, tokens, choices]. One that is out of range counts as 0.
void sort_by_expert(const Launch& launch, const ConstTensor& ids, int experts, const SortedChoices& sorted);

}  // namespace quern::cuda
