#pragma once

#include <map>
#include <vector>

#include "backends/cpu/page_writer.h"
#include "backends/cpu/rows.h"
#include "backends/cpu/rows/row_kernels.h"
#include "backends/cpu/thread_pool.h"

namespace quern::cpu {

// The keys and values of a plan's attention steps. A page is [step][head], each laid out as a HeadPage.
class KvCache {
 public:
  // Steps are known by their addresses in `plan`.
  KvCache(const Plan& plan, int pages, CacheType type, Target target, ThreadPool& pool);

  [[nodiscard]] size_t bytes() const { return memory_.bytes(); }
  [[nodiscard]] HeadPage layout(const AttentionStep& step) const { return {step.head_size, type_}; }

  // Normalizes and rotates the queries and keys in place, then stores the keys and values.
  void append(const AttentionStep& step, std::span<const TokenPlace> tokens, Rows queries, Rows keys, Rows values);

  // The page that holds a sequence's position.
  [[nodiscard]] std::byte* page(const AttentionStep& step, int head, TokenPlace place) const {
    return memory_.data<std::byte>() + place.sequence->pages[place.position / kPageTokens] * page_bytes_ +
           step_starts_.at(&step) + head * layout(step).bytes();
  }

 private:
  // The turn of each pair at one position. Steps mostly have the same rope, and so share it.
  struct Rotation {
    int position = -1;
    std::vector<double> frequencies;
    std::vector<float> values;

    Rotations move_to(int new_position, const Rope& rope, const RowKernels& kernels);
  };

  CacheType type_;
  const AttentionKernels& kernels_;
  const RowKernels& row_kernels_;
  ThreadPool& pool_;
  std::map<const AttentionStep*, size_t> step_starts_;
  size_t page_bytes_ = 0;
  Buffer memory_;
  std::vector<Rotation> rotations_;  // for each token of a step
  std::vector<PageWriter> writers_;  // for each thread
};

}  // namespace quern::cpu
