// The kernel library: free functions over views of the caller's memory.
//
// - All tensors of a call are on one device, which does the work. They have any strides, and may be empty.
// - Numbers are F32, F16 or BF16 in any mix, and are computed in F32. Ids and positions are I32 or I64.
// - An output may be the very view that an input of its shape is, except in products and top_k, and except for an
//   input among the options. No other overlap is allowed.
// - Bad arguments throw quern::Error before anything is written. A GPU can't report an id that is out of range without
//   waiting, so there the results that depend on it are NaN, and no memory outside the views is touched.
#pragma once

#include <optional>
#include <span>

#include "quern/attention.h"
#include "quern/products.h"
#include "quern/tensor.h"

namespace quern {

void dequantize(const Blocks& blocks, const Tensor& out, Stream stream = {});
// out[..., :] = table[ids[...], :]
void get_rows(const Blocks& table, const ConstTensor& ids, const Tensor& out, Stream stream = {});

enum class RopeLayout {
  kAdjacent,   // pair i is elements 2i and 2i + 1
  kHalfSplit,  // pair i is elements i and i + the number of pairs (NeoX)
};

// Pairs that turn more than beta_fast times over the original context aren't scaled, those that turn less than
// beta_slow times are, and those between are blended.
struct Yarn {
  int64_t original_context = 0;
  float beta_fast = 32;
  float beta_slow = 1;
  std::optional<float> magnitude;  // of the rotation; 1 + ln(max(scaling, 1)) / 10 if absent
  bool whole_pairs = true;         // the blend starts and ends at whole pairs
};

// Pair i turns by position * base^(-2i / rotated) / (scaling * frequency_factors[i]) radians.
struct RopeOptions {
  RopeLayout layout = RopeLayout::kAdjacent;
  std::optional<int64_t> rotated;  // how many of a head's first elements; all if absent
  float base = 10000;
  float scaling = 1;
  std::optional<Yarn> yarn;
  std::optional<ConstTensor> frequency_factors;  // [rotated / 2]
};

// x is [tokens, heads, head_size] or a batch of those. Positions broadcast to its dimensions before the heads.
void rope(const ConstTensor& x, const ConstTensor& positions, const Tensor& out, const RopeOptions& options = {},
          Stream stream = {});

// In these three, scores are [..., heads, queries, keys], and query q is at position past + q.

// Scores of keys after their query become -infinity.
void causal_mask(const ConstTensor& scores, int64_t past, const Tensor& out, Stream stream = {});
// Adds -slope * |query's position - key|. With n the largest power of two up to the number of heads, head h < n has the
// slope 2^(-max_bias (h + 1) / n), and head n + i has 2^(-max_bias (2i + 1) / 2n).
void alibi(const ConstTensor& scores, float max_bias, int64_t past, const Tensor& out, Stream stream = {});

struct SoftmaxOptions {
  float scale = 1;
  std::optional<ConstTensor> mask;  // added after the scale; broadcasts
  float alibi_max_bias = 0;         // 0 for none
  int64_t past = 0;                 // for ALiBi
};

// Over each row. A row of -infinity gives zeros.
void softmax(const ConstTensor& scores, const Tensor& out, const SoftmaxOptions& options = {}, Stream stream = {});

struct NormOptions {
  float epsilon = 1e-5F;
  std::optional<ConstTensor> gain, bias;  // [columns]
};

// Over each row.
void rms_norm(const ConstTensor& x, const Tensor& out, const NormOptions& options = {}, Stream stream = {});
void layer_norm(const ConstTensor& x, const Tensor& out, const NormOptions& options = {}, Stream stream = {});

// Inputs broadcast to the output's shape, as in NumPy.
void add(const ConstTensor& a, const ConstTensor& b, const Tensor& out, Stream stream = {});
void mul(const ConstTensor& a, const ConstTensor& b, const Tensor& out, Stream stream = {});
void div(const ConstTensor& a, const ConstTensor& b, const Tensor& out, Stream stream = {});
void scale(const ConstTensor& x, float factor, const Tensor& out, Stream stream = {});
void silu(const ConstTensor& x, const Tensor& out, Stream stream = {});
// The tanh form.
void gelu(const ConstTensor& x, const Tensor& out, Stream stream = {});
// activation(gate) * up
void gated_silu(const ConstTensor& gate, const ConstTensor& up, const Tensor& out, Stream stream = {});
void gated_gelu(const ConstTensor& gate, const ConstTensor& up, const Tensor& out, Stream stream = {});

// These three convert between float types, and also take integers of one type.
void copy(const ConstTensor& x, const Tensor& out, Stream stream = {});
// Tiles x: each of the output's dimensions is a multiple of x's.
void repeat(const ConstTensor& x, const Tensor& out, Stream stream = {});
// A negative dimension counts from the last.
void concat(std::span<const ConstTensor> parts, int dimension, const Tensor& out, Stream stream = {});

// Each row's k highest, in falling order, where k is the outputs' last dimension. Ties go to the lowest index, and NaN
// is highest.
void top_k(const ConstTensor& x, const Tensor& values, const Tensor& indexes, Stream stream = {});
// The same for one. `indexes` lacks x's last dimension.
void argmax(const ConstTensor& x, const Tensor& indexes, Stream stream = {});

}  // namespace quern
