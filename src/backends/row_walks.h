// What the calls of row_operations.h go through, on any device.
#pragma once

#include "backends/row_operations.h"
#include "backends/walk.h"

namespace quern {

// Tiling splits each dimension in two, and copying an I64 as two I32 takes one more.
constexpr int kMaxTiledAxes = 2 * kMaxRank + 1;

// The axes of a copy that tiles x, which is operand 1, with each element taken as `parts` smaller ones.
template <int kOperands>
Axes<kOperands, kMaxTiledAxes> tiled_axes(const ConstTensor& x, const Tensor& out, int parts = 1) {
  Axes<kOperands, kMaxTiledAxes> axes;
  axes.add({parts, {1, 1}});
  for (int i = 0; i < kMaxRank; ++i) {
    axes.add({x.shape[i], {parts * out.strides[i], parts * x.strides[i]}});
    axes.add({out.shape[i] / x.shape[i], {parts * out.strides[i] * x.shape[i], 0}});
  }
  return axes;
}

// Blocks of a float format, whose elements are of this type.
inline ConstTensor as_tensor(const Blocks& blocks, DataType type) {
  Extents strides = blocks.strides;
  for (int64_t& stride : strides) stride /= size_of(type);
  return {blocks.data, type, blocks.shape, blocks.device, strides};
}

// The rows of get_rows(): in the output, in the table before an id moves them, and in the ids.
inline Axes<3> picked_rows(const ConstTensor& ids, const Tensor& out) {
  return Axes<3>::of(out.shape, 3, {out.strides, Extents{}, Extents{ids.strides[1], ids.strides[2], ids.strides[3]}});
}

// In the output, x and the positions.
inline Walk<3> rope_tokens(const RopeCall& call) {
  const Extents positions{call.positions.strides[2], call.positions.strides[3]};
  return Walk(Axes<3>::of(call.out.shape, 2, {call.out.strides, call.x.strides, positions}));
}

// In the indexes, the values and x.
inline Walk<3> ranked_rows(const TopKCall& call) {
  return Walk(Axes<3>::of(call.x.shape, 3, {call.indexes.strides, call.values.strides, call.x.strides}));
}

struct ScoreRows {
  // The last two are no offsets, but the row's indexes, and 0 if the call doesn't need them.
  enum : int { kOut, kScores, kMask, kHead, kQuery, kOperands };
};

inline Walk<ScoreRows::kOperands> score_rows(const ScoresCall& call) {
  const bool has_alibi = call.options.alibi_max_bias != 0;
  auto axes = Axes<ScoreRows::kOperands>::of(
      call.out.shape, 3,
      {call.out.strides, call.scores.strides, call.options.mask ? call.options.mask->strides : Extents{},
       Extents{0, has_alibi ? 1 : 0}, Extents{0, 0, has_alibi || call.is_causal ? 1 : 0}});
  // Long rows that share a row of the mask go together, or it would leave the cache between them.
  constexpr int64_t kLongRow = 512;
  for (int i = 1; call.options.mask && call.out.shape[3] >= kLongRow && i < axes.count(); ++i) {
    if (axes[i].strides[ScoreRows::kMask] == 0) std::rotate(&axes[0], &axes[i], &axes[i] + 1);
  }
  return Walk(axes);
}

}  // namespace quern
