// The caller's tensors and page tables, as the kernels of the stand-alone operations see them.
#pragma once

#include <climits>

#include "backends/cuda/attention/cache.cuh"
#include "backends/cuda/attention/score_rules.cuh"

namespace quern::cuda {

inline TensorView view_of(const std::optional<ConstTensor>& tensor) {
  if (!tensor) return {};
  const auto& [a, b, c, d] = tensor->strides;
  return {const_cast<void*>(tensor->data), tensor->type, {a, b, c, d}};
}

// [sequence][token][head][element]. Past the end of a head, loads give zeros and stores do nothing.
struct HeadsView : TensorView {
  int size;
  bool has_whole_runs;

  explicit HeadsView(const ConstTensor& tensor)
      : TensorView(view_of(tensor)),
        size(static_cast<int>(tensor.shape[3])),
        has_whole_runs(size % kRunElements == 0 && has_aligned_runs(tensor, kRunElements)) {}

  // Run i starts at element(i) of the head at offset head(i). All loads are in flight together.
  template <int kRuns, class Head, class Element>
  __device__ __forceinline__ void load(float (&runs)[kRuns][kRunElements], Head head, Element element) const {
    if (has_whole_runs) {
      Elements<kRunElements> fetched[kRuns] = {};
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
        if (element(i) < size) fetched[i].fetch(data, type, head(i) + element(i));
      }
#pragma unroll
      for (int i = 0; i < kRuns; ++i) fetched[i].widen(type, runs[i]);
      return;
    }
#pragma unroll 1
    for (int j = 0; j < kRunElements; ++j) {
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
        const int at = element(i) + j;
        shift(runs[i], at < size ? load_float(data, type, head(i) + at * strides[3]) : 0);
      }
    }
  }

  template <int kCount>
  __device__ __forceinline__ void store(int64_t head, int element, float (&&values)[kCount]) const {
    if (element >= size) return;
    if (has_whole_runs) return store_floats(data, type, head + element, values);
#pragma unroll 1
    for (int at = element; at < min(element + kCount, size); ++at)
      store_float(data, type, head + at * strides[3], shift(values, 0));
  }

 private:
  // Lets a loop go through registers, which it can't index. Gives the first.
  template <int kCount>
  __device__ __forceinline__ static float shift(float (&values)[kCount], float last) {
    const float first = values[0];
#pragma unroll
    for (int i = 0; i + 1 < kCount; ++i) values[i] = values[i + 1];
    values[kCount - 1] = last;
    return first;
  }
};

struct PagedView {
  // So that sums of positions fit an int.
  static constexpr int kMostPositions = 1 << 30;

  void* cache;
  int64_t pages;
  int kv_heads;
  int capacity;  // the positions that a row of the table has room for
  TensorView table, starts;

  PagedView(const KvCache& cache, const Sequences& sequences)
      : cache(cache.data),
        pages(cache.pages),
        kv_heads(cache.kv_heads),
        capacity(std::min<int64_t>(sequences.pages.shape[3], kMostPositions / kPageTokens) * kPageTokens),
        table(view_of(sequences.pages)),
        starts(view_of(sequences.starts)) {}

  __device__ static int64_t entry(const TensorView& numbers, int64_t sequence) {
    return load_index(numbers.data, numbers.type, sequence * numbers.strides[3]);
  }

  // It isn't checked yet, so that nothing need wait for it.
  __device__ int64_t page(int64_t sequence, int column) const {
    return load_index(table.data, table.type, sequence * table.strides[2] + column * table.strides[3]);
  }

  __device__ bool has(int64_t page) const { return static_cast<uint64_t>(page) < static_cast<uint64_t>(pages); }
};

// Calls visit(layout) with an object of the cache's CacheLayout.
template <class Visitor>
void visit_layout(const KvCache& cache, Visitor visit) {
  const auto with_size = [&]<int kSize>() {
    if (cache.type == CacheType::kF16) return visit(CacheLayout<kSize, CacheType::kF16>{});
    visit(CacheLayout<kSize, CacheType::kQ8_0>{});
  };
  const int size = padded_head_size(cache.head_size);
  if (size == 64) return with_size.template operator()<64>();
  if (size == 128) return with_size.template operator()<128>();
  with_size.template operator()<256>();
}

}  // namespace quern::cuda
