// The variants of attention, which all of its kernels share.
#pragma once

#include <numbers>

#include "backends/alibi.h"
#include "backends/cuda/elements.cuh"
#include "backends/cuda/primitives.cuh"

namespace quern::cuda {

// Kernels keep scores times this, for exp2.
constexpr float kLog2OfE = std::numbers::log2e_v<float>;
// Where a running maximum starts. It is finite, so that a query which has seen nothing yet makes no NaN.
constexpr float kLowestScore = -3e38F;

// A tensor of four dimensions. Its data is null if it is absent.
struct TensorView {
  void* data;
  DataType type;
  int64_t strides[kMaxRank];

  __device__ int64_t offset(int64_t a, int64_t b, int64_t c) const {
    return a * strides[0] + b * strides[1] + c * strides[2];
  }
};

// One head of one token, which sees positions `first` to `end`.
struct QueryRow {
  int sequence, token, head;
  int position, first, end;
};

// A kernel pays nothing for the fields that it knows to be zero.
struct ScoreRules {
  float log2_scale;
  bool sees_ahead;  // not causal
  int window;
  bool is_biased;  // by the next three, or by a scale that doesn't keep the order of scores
  float soft_cap, alibi_max_bias;
  TensorView mask, sinks;
  int heads;  // for ALiBi

  template <bool kMayBeBiased>
  __device__ ScoreRules limited() const {
    ScoreRules rules = *this;
    rules.is_biased = kMayBeBiased && is_biased;
    return rules;
  }

  __device__ QueryRow row(int sequence, int token, int head, int position, int length) const {
    const int first = window > 0 ? max(position - window + 1, 0) : 0;
    return {sequence, token, head, position, first, sees_ahead ? length : min(position + 1, length)};
  }

  // score(i) is a reference to the product of the row's query and the key at position start + offset(i).
  template <int kCount, class Score, class Offset>
  __device__ __forceinline__ void hide(const QueryRow& row, int start, Score score, Offset offset) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (offset(i) >= row.end - start || (window > 0 && offset(i) < row.first - start)) score(i) = -INFINITY;
    }
  }

  // Turns such products into scores.
  template <int kCount, class Score, class Offset>
  __device__ __forceinline__ void weigh(const QueryRow& row, int start, Score score, Offset offset) const {
    const auto for_each = [&](auto update) QUERN_INLINE {
#pragma unroll
      for (int i = 0; i < kCount; ++i) score(i) = update(score(i), offset(i));
    };
    if (is_biased && soft_cap > 0) {
      // The hardware's tanh is too coarse to be multiplied by a cap.
      const float steepness = 2 * log2_scale / soft_cap, cap = soft_cap * kLog2OfE;
      for_each([&](float product, int) { return cap * precise_tanh(product * steepness); });
    } else {
      for_each([&](float product, int) { return __fmul_rn(product, log2_scale); });
    }
    if (!is_biased) return;
    if (alibi_max_bias > 0) {
      const float slope = -alibi_slope(alibi_max_bias, row.head, heads) * kLog2OfE;
      const auto distance = static_cast<float>(row.position - start);
      for_each([&](float value, int at) { return fmaf(fabsf(distance - static_cast<float>(at)), slope, value); });
    }
    if (mask.data == nullptr) return;
    if (mask.type == DataType::kF32) return add_mask<kCount, uint32_t>(row, start, score, offset);
    add_mask<kCount, uint16_t>(row, start, score, offset);
  }

  // What turns a row's weighted values into its output, given its highest score and its weight relative to that.
  __device__ float normalizer(int head, float highest, float weight) const {
    if (weight == 0) return 0;
    if (sinks.data != nullptr)
      weight += fast_exp2(fmaf(load_float(sinks.data, sinks.type, head * sinks.strides[3]), kLog2OfE, -highest));
    return __fdividef(1, weight);
  }

 private:
  // Nothing here branches, so that several loads are in flight.
  template <int kCount, class Word, class Score, class Offset>
  __device__ __forceinline__ void add_mask(const QueryRow& row, int start, Score score, Offset offset) const {
    constexpr int kAtOnce = std::min(kCount, 16);
    const Word* words = static_cast<const Word*>(mask.data) + mask.offset(row.sequence, row.head, row.token);
#pragma unroll
    for (int first = 0; first < kCount; first += kAtOnce) {
      uint32_t bits[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        bits[i] = words[min(start + offset(first + i), max(row.end - 1, 0)) * mask.strides[3]];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float term = sizeof(Word) == sizeof(float) ? __uint_as_float(bits[i]) : widen_pair(bits[i], mask.type).x;
        // The lowest float, which some use for -infinity, stays finite.
        const bool is_too_low = term < kLowestScore / 2 && term > -INFINITY;
        score(first + i) = fmaf(is_too_low ? kLowestScore / 2 : term, kLog2OfE, score(first + i));
      }
    }
  }

  // tanh(x), from 2 x log2(e). Near 0 the quotient cancels, and the series takes over.
  __device__ static float precise_tanh(float exponent) {
    const float x = exponent * (0.5F / kLog2OfE), square = x * x;
    const float series = fmaf(x * square, fmaf(square, 2.F / 15, -1.F / 3), x);
    return square < 0x1p-6F ? series : 1 - __fdividef(2, fast_exp2(exponent) + 1);
  }
};

}  // namespace quern::cuda
