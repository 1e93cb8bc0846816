// A stage's queries, keys and values on their way into attention.
#pragma once

#include "backends/cuda/attention/cache.cuh"
#include "backends/cuda/attention/score_rules.cuh"
#include "backends/cuda/layers.cuh"

namespace quern::cuda {

__device__ inline ScoreRules rules_of(const Attention& attention) { return {.log2_scale = attention.log2_scale}; }

// Calls visit(CacheLayout{}) for a stage's cache.
#pragma nv_exec_check_disable
template <class Visitor>
__host__ __device__ __forceinline__ void visit_stage_layout(int padded_head_size, CacheType type, Visitor&& visit) {
  if (type == CacheType::kF16) {
    padded_head_size == 64 ? visit(CacheLayout<64>{}) : visit(CacheLayout<kMaxHeadSize>{});
  } else {
    padded_head_size == 64 ? visit(CacheLayout<64, CacheType::kQ8_0>{})
                           : visit(CacheLayout<kMaxHeadSize, CacheType::kQ8_0>{});
  }
}

template <class Visitor>
void visit_stage_layout(const Attention& attention, Visitor&& visit) {
  visit_stage_layout(attention.padded_head_size, attention.cache_type, visit);
}

// A warp's hold on one head of one token. Lane l has pairs l, l + 32 and so on, as RoPE pairs them. Queries and keys
// stay in that order, which their dot product doesn't see. Padding is zero.
template <class Layout>
class Head {
 public:
  static constexpr int kLanePairs = Layout::kHeadSize / 2 / kWarpSize;

  // Fetches what doesn't depend on the previous stage.
  __device__ Head(const Attention& attention, const Batch& batch, int token, HeadKind kind, int head)
      : attention_(attention), norm_(kind == HeadKind::kQuery ? attention.query_norm : attention.key_norm) {
    const bool is_value = kind == HeadKind::kValue;
    has_norm_ = !is_value && norm_.gain != nullptr;
    start_ = head * attention.head_size + (is_value                 ? attention.value_start
                                           : kind == HeadKind::kKey ? attention.key_start
                                                                    : 0);
    split_pairs_ = is_value ? 0 : attention.split_pairs;
    const float2* rotations = batch.rotations + token * batch.rotation_stride + attention.rope_start;
#pragma unroll
    for (int i = 0; i < kLanePairs; ++i) {
      rotation_[i] = is_value ? float2{1, 0} : rotations[pair(i)];
      gain_[i] = has_norm_ ? float2{norm_.gain[elements(i).x], norm_.gain[elements(i).y]} : float2{1, 1};
    }
  }

  // value(column) gives the previous stage's output.
  template <class Load>
  __device__ void load(Load value) {
#pragma unroll
    for (int i = 0; i < kLanePairs; ++i) {
      const bool present = 2 * pair(i) < attention_.head_size;
      values_[i] = present ? float2{value(start_ + elements(i).x), value(start_ + elements(i).y)} : float2{0, 0};
    }
  }

  __device__ void normalize_and_rotate() {
    float factor = 1;
    if (has_norm_) {
      float squares = 0;
#pragma unroll
      for (int i = 0; i < kLanePairs; ++i)
        squares = fmaf(values_[i].x, values_[i].x, fmaf(values_[i].y, values_[i].y, squares));
      factor = inverse_deviation(lanes_sum(squares), attention_.head_size, DeviceNorm{.epsilon = norm_.epsilon});
    }
#pragma unroll
    for (int i = 0; i < kLanePairs; ++i) {
      const float x = values_[i].x * factor * gain_[i].x, y = values_[i].y * factor * gain_[i].y;
      values_[i] = rotated({x, y}, rotation_[i]);
    }
  }

  __device__ void store(half* row) const {
#pragma unroll
    for (int i = 0; i < kLanePairs; ++i) reinterpret_cast<half2*>(row)[pair(i)] = __float22half2_rn(values_[i]);
  }

  __device__ void store(std::byte* matrix, int position) const {
#pragma unroll
    for (int i = 0; i < kLanePairs; ++i)
      Layout::template store<2>(matrix, position, 2 * pair(i), {values_[i].x, values_[i].y});
  }

  __device__ void store(typename Layout::Run* row) const {
#pragma unroll
    for (int i = 0; i < kLanePairs; ++i) Layout::template store<2>(row, 2 * pair(i), {values_[i].x, values_[i].y});
  }

 private:
  __device__ static int pair(int i) { return i * kWarpSize + lane_index(); }
  __device__ int2 elements(int i) const {
    return pair(i) < split_pairs_ ? int2{pair(i), pair(i) + split_pairs_} : int2{2 * pair(i), 2 * pair(i) + 1};
  }

  const Attention& attention_;
  const HeadNorm& norm_;
  bool has_norm_;
  int start_, split_pairs_;
  float2 rotation_[kLanePairs], gain_[kLanePairs], values_[kLanePairs];
};

}  // namespace quern::cuda
