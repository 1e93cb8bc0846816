// How a stand-alone attention call is cut up. A sequence's queries for one KV head are rows, numbered
// token * group + head in the group. A unit is a run of rows, and its context is split over blocks if there are few
// units. Nothing here depends on the other sequences, except which blocks do the work.
#pragma once

#include "backends/attention_operations.h"
#include "backends/cuda/attention/caller_views.cuh"
#include "backends/cuda/attention/partials.cuh"
#include "backends/cuda/launch.h"

namespace quern::cuda {

// What a kernel asks of the cutting.
struct UnitShape {
  int rows;
  int resident_blocks;  // on a multiprocessor
  int least_positions;  // in a split
};

struct CallArguments {
  HeadsView queries, out;
  PagedView paged;
  TensorView lengths;
  ScoreRules rules;
  int tokens, group;
  int mask_positions;
  int unit_rows, units;  // for each sequence and KV head
  int most_splits, least_positions;
  int splits;       // the most that the call's shapes allow
  float* partials;  // [sequence][KV head][row][split]
  int sequences;
};

// Calls attend(arguments) for runs of the call's sequences, and merges the splits of each.
void attend_in_units(const Launch& launch, const AttentionCall& call, UnitShape shape,
                     void (*attend)(const Launch& launch, const KvCache& cache, const CallArguments& arguments));

// Stands in for a page whose id is out of range, in any layout. The keys end where the values begin. They are NaN and
// the values zero, so only the queries that see it get NaN.
struct AbsentPage {
  static constexpr int kWords = CacheLayout<256>::kMatrixBytes / sizeof(uint32_t);
  alignas(128) uint32_t keys[kWords];
  uint32_t values[kWords] = {};

  constexpr AbsentPage() : keys() {
    for (uint32_t& word : keys) word = ~0U;
  }
};
static __device__ const AbsentPage kAbsentPage;

// Like await_previous_kernel(), but the merge starts only after this wait. So it needn't wait to read the caller's
// data.
__device__ inline void await_callers_kernels() {
  if constexpr (kIsHopper) asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" : : : "memory");
}

class CallUnit {
 public:
  __device__ CallUnit(const CallArguments& call, int sequence, int kv_head, int unit)
      : call_(call), sequence_(sequence), kv_head_(kv_head), first_row_(unit * call.unit_rows) {
    const int64_t start = PagedView::entry(call.paged.starts, sequence_);
    const int64_t length =
        call.lengths.data != nullptr ? PagedView::entry(call.lengths, sequence_) : start + call.tokens;
    const bool is_valid = start >= 0 && start <= INT_MAX - call.tokens && length >= 0 && length <= call.paged.capacity;
    start_ = is_valid ? static_cast<int>(start) : 0;
    length_ = is_valid ? min(static_cast<int>(length), call.mask_positions) : -1;
  }

  __device__ int rows() const { return min(call_.unit_rows, call_.tokens * call_.group - first_row_); }

  // The last row stands in for those past the end.
  __device__ QueryRow row(int index) const {
    const unsigned row = first_row_ + min(index, rows() - 1), group = call_.group;
    const int token = row / group;
    return call_.rules.row(sequence_, token, kv_head_ * group + row % group, start_ + token, length_);
  }

  // The positions that any row sees, from the start of a page.
  __device__ int begin() const { return min(row(0).first, max(length_, 0)) & -kPageTokens; }
  __device__ int end() const { return row(0).first < length_ ? row(call_.unit_rows).end : begin(); }

  __device__ Splitting splitting() const {
    return Splitting::of(end() - begin(), call_.most_splits, call_.least_positions);
  }

  __device__ int64_t page(int column) const { return call_.paged.page(sequence_, column); }

  template <class Layout>
  __device__ const std::byte* keys(int64_t page) const {
    if (!call_.paged.has(page)) return reinterpret_cast<const std::byte*>(kAbsentPage.values) - Layout::kMatrixBytes;
    return Layout::keys(call_.paged.cache, call_.paged.kv_heads, static_cast<int>(page), kv_head_);
  }

  __device__ int64_t offset_in(const HeadsView& heads, const QueryRow& row) const {
    return heads.offset(sequence_, row.token, row.head);
  }

  __device__ float normalizer(const QueryRow& row, float highest, float weight) const {
    return length_ < 0 ? NAN : call_.rules.normalizer(row.head, highest, weight);
  }

  template <int kHeadSize>
  __device__ PartialRows<kHeadSize> partials(int index) const {
    const int64_t matrix = int64_t{sequence_} * call_.paged.kv_heads + kv_head_;
    const int64_t row = matrix * (call_.tokens * call_.group) + first_row_ + index;
    return {{call_.partials + row * call_.splits * partial_floats(kHeadSize)}};
  }

  __device__ void store(int index, int element, const Partial& total) const {
    const QueryRow at = row(index);
    const float4 v = total.times(normalizer(at, total.highest, total.weight));
    call_.out.store(offset_in(call_.out, at), element, {v.x, v.y, v.z, v.w});
  }

 private:
  const CallArguments& call_;
  int sequence_, kv_head_, first_row_;
  int start_;
  int length_;  // -1 if that or the start is out of range
};

}  // namespace quern::cuda
