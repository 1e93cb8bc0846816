// Products with tiles, in both forms, for one matrix, batches of them, and experts.
#pragma once

#include "backends/metal/kernels/tiles.metal"

namespace quern {
namespace msl {

// Pairs that share a matrix have neighbouring numbers, unless ids pick the matrices.
struct Pair {
  Place place;
  long matrix;
};

inline Pair pair_of(constant ProductArguments& call, long number) {
  Place place;
  place.c = take(number, call.sharing[2]);
  place.b = take(number, call.sharing[1]);
  place.a = take(number, call.sharing[0]);
  if (call.ids.data != nullptr) return {place, load_index(call.ids, {0, 0, place.b}, place.c)};
  const long matrix = number;
  place.b += take(number, call.shape[1]) * call.sharing[1];
  place.a += number * call.sharing[0];
  return {place, matrix};
}

inline bool exists(constant ProductArguments& call, long matrix) {
  return matrix >= 0 && matrix < call.shape[0] * call.shape[1];
}

inline device float* inputs_of(constant ProductArguments& call, Place place) {
  return reinterpret_cast<device float*>(call.x.data) + offset_of(call.x.strides, place);
}

// Inputs past the row's end are 0. Only a format with short blocks can end inside a slice.
template <class Block>
QUERN_INLINE float4 load_inputs(device float* x, uint column, uint columns) {
  if (Block::kBlockWeights >= kSliceColumns || column + 4 <= columns) {
    return float4(*reinterpret_cast<device packed_float4*>(x + column));
  }
  return float4(column < columns ? x[column] : 0.0F, column + 1 < columns ? x[column + 1] : 0.0F,
                column + 2 < columns ? x[column + 2] : 0.0F, 0.0F);
}

// The tile with this row. Rows past the last tile read that one again, and aren't stored.
template <class Block>
Slice<Block> first_slice(constant ProductArguments& call, Thread self, long matrix, long row) {
  const long slices = divide_up(call.shape[3], kSliceColumns), tiles = divide_up(call.shape[2], kTileRows);
  const long tile = matrix * tiles + min(row / kTileRows, tiles - 1);
  return {call.tiles + tile * tile_bytes<Block>(slices), self.memory, uint(slices), 0};
}

// Stores the sums of four rows.
inline void finish(constant ProductArguments& call, Pair pair, long row, float4 sums) {
  const Row out = row_at(call.out, pair.place, call.shape[2]);
  if (!exists(call, pair.matrix)) {
    sums = float4(NAN);
  } else if (call.bias.data != nullptr) {
    long a = pair.matrix;
    const long b = take(a, call.shape[1]);
    sums += load(row_at(call.bias, {0, a, b}, out.size), row);
  }
  store(out, row, call.accumulates ? sums + load(out, row) : sums);
}

// Scales come in once for each group: the sum of (scale * level + offset) x is scale * sum(level x) + offset * sum(x).
template <class Block>
QUERN_INLINE float4 add_slice(float4 sums, const thread Slice<Block>& slice, const thread float4* x) {
  constexpr int kGroup = Slice<Block>::group_weights();
  QUERN_UNROLL
  for (int first = 0; first < kSliceColumns; first += kGroup) {
    float4 levels = float4(0.0F), inputs = float4(0.0F);
    QUERN_UNROLL
    for (int j = 0; j < kGroup; ++j) {
      const int i = first + j;
      levels = fma(slice.level(i), float4(x[i / 4][i % 4]), levels);
      if (i % 4 == 0) inputs += x[i / 4];
    }
    const Scaling scaling = slice.scaling(first);
    sums = fma(scaling.scale, levels, sums);
    if (Slice<Block>::has_offset()) sums = fma(scaling.offset, float4(sum_of(inputs)), sums);
  }
  return sums;
}

// A simdgroup takes a few tiles for one pair. A lane holds the inputs of one slice in registers, for all those rows.
// Groups of the same rows are neighbours, so that the weights of several pairs come from memory once.
template <class Block>
void matrix_vector(constant ProductArguments& call, Thread self) {
  share_levels<Block>(self);
  long row_group = self.group;
  const Pair pair = pair_of(call, take(row_group, call.pairs));
  const long row = (row_group * (self.threads / kLanes) + self.simdgroup) * kSimdgroupTiles * kTileRows;
  if (row >= call.shape[2]) return;

  Slice<Block> tiles[kSimdgroupTiles];
  float4 sums[kSimdgroupTiles];
  QUERN_UNROLL
  for (int t = 0; t < kSimdgroupTiles; ++t) {
    tiles[t] = first_slice<Block>(call, self, pair.matrix, row + t * kTileRows);
    sums[t] = float4(0.0F);
  }
  device float* inputs = inputs_of(call, pair.place);
  const uint slices = exists(call, pair.matrix) ? tiles[0].slices : 0;
  for (uint number = self.lane; number < slices; number += kLanes) {
    float4 x[kSliceColumns / 4];
    QUERN_UNROLL
    for (int i = 0; i < kSliceColumns / 4; ++i) {
      x[i] = load_inputs<Block>(inputs, number * kSliceColumns + 4 * i, uint(call.shape[3]));
    }
    QUERN_UNROLL
    for (int t = 0; t < kSimdgroupTiles; ++t) {
      tiles[t].number = number;
      sums[t] = add_slice(sums[t], tiles[t], x);
    }
  }

  float4 own = float4(0.0F);
  QUERN_UNROLL
  for (int t = 0; t < kSimdgroupTiles; ++t) {
    const float4 total = simd_sum(sums[t]);
    if (int(self.lane) == t) own = total;
  }
  if (self.lane < kSimdgroupTiles) finish(call, pair, row + self.lane * kTileRows, own);
}

// Writes a tile's part of the panel, which is [column][row]. Each simdgroup takes eight columns of each slice.
template <class Block>
void decode_slice(Thread self, const thread Slice<Block>& slice, threadgroup float* to) {
  if (slice.number >= slice.slices) {
    for (uint i = 0; i < 8; ++i) *fours_at(to + (8 * self.simdgroup + i) * kPanelStride) = float4(0.0F);
    return;
  }
  QUERN_UNROLL
  for (int first = 0; first < kSliceColumns; first += 8) {
    if (first != 8 * int(self.simdgroup)) continue;
    const Scaling scaling = slice.scaling(first);
    QUERN_UNROLL
    for (int j = 0; j < 8; ++j) {
      *fours_at(to + (first + j) * kPanelStride) = fma(scaling.scale, slice.level(first + j), scaling.offset);
    }
  }
}

// A simdgroup's part of the results: 16 pairs by 32 rows.
struct PanelSums {
  simdgroup_float8x8 parts[2][4];

  void clear() {
    QUERN_UNROLL
    for (int i = 0; i < 8; ++i) parts[i / 4][i % 4] = make_filled_simdgroup_matrix<float, 8, 8>(0.0F);
  }

  void add(threadgroup float* inputs, threadgroup float* weights, uint columns) {
    for (uint column = 0; column < columns; column += 8) {
      simdgroup_float8x8 x[2], w;
      QUERN_UNROLL
      for (int i = 0; i < 2; ++i) simdgroup_load(x[i], inputs + 8 * i * kPanelStride + column, kPanelStride);
      QUERN_UNROLL
      for (int j = 0; j < 4; ++j) {
        simdgroup_load(w, weights + column * kPanelStride + 8 * j, kPanelStride);
        QUERN_UNROLL
        for (int i = 0; i < 2; ++i) simdgroup_multiply_accumulate(parts[i][j], x[i], w, parts[i][j]);
      }
    }
  }

  void write(threadgroup float* to) {
    QUERN_UNROLL
    for (int i = 0; i < 8; ++i) {
      simdgroup_store(parts[i / 4][i % 4], to + i / 4 * 8 * kPanelStride + i % 4 * 8, kPanelStride);
    }
  }
};

inline ExpertBatch batch_of(constant ProductArguments& call, long number) {
  if (call.batches != nullptr) {
    device ExpertBatch* batch = reinterpret_cast<device ExpertBatch*>(call.batches) + number;
    return {batch->expert, batch->first, batch->count};
  }
  const long sharing = call.sharing[0] * call.sharing[1] * call.sharing[2];
  const long first = take(number, divide_up(sharing, kBatchPairs)) * kBatchPairs;
  return {number, number * sharing + first, min(sharing - first, long(kBatchPairs))};
}

// A group takes kPanelRows rows for a batch of pairs that share a matrix. Four threads look after each pair.
template <class Block>
void matrix_matrix(constant ProductArguments& call, Thread self) {
  long batch_number = self.group;
  const long first_row = take(batch_number, divide_up(call.shape[2], kPanelRows)) * kPanelRows;
  const ExpertBatch batch = batch_of(call, batch_number);
  if (batch.count == 0) return;
  share_levels<Block>(self);
  threadgroup float* weights = self.memory + kLevelTableBytes / 4;
  threadgroup float* inputs = weights + kPanelColumns * kPanelStride;

  const uint own_pair = self.index() / 4, own_start = self.index() % 4 * 4;
  const bool has_pair = own_pair < batch.count;
  const long sorted = batch.first + (has_pair ? own_pair : 0);
  const Pair pair = pair_of(call, call.order != nullptr ? reinterpret_cast<device long*>(call.order)[sorted] : sorted);
  device float* x = inputs_of(call, pair.place);
  threadgroup float* own_inputs = inputs + own_pair * kPanelStride;

  constexpr int kPanelTiles = kPanelRows / kTileRows;
  const uint own_row = self.lane % kPanelTiles * kTileRows, own_slice = self.lane / kPanelTiles;
  Slice<Block> slice = first_slice<Block>(call, self, batch.expert, first_row + own_row);

  const uint sums_pair = self.simdgroup / 2 * 16, sums_row = self.simdgroup % 2 * 32;
  const bool has_sums = sums_pair < batch.count && first_row + sums_row < call.shape[2];
  PanelSums sums;
  sums.clear();
  const uint columns = exists(call, batch.expert) ? uint(call.shape[3]) : 0;
  for (uint first = 0; first < columns; first += kPanelColumns) {
    slice.number = first / kSliceColumns + own_slice;
    decode_slice(self, slice, weights + own_slice * kSliceColumns * kPanelStride + own_row);
    for (uint i = own_start; i < kPanelColumns; i += 16) {
      *fours_at(own_inputs + i) =
          has_pair && first + i < columns ? load_inputs<Block>(x, first + i, columns) : float4(0.0F);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (has_sums)
      sums.add(inputs + sums_pair * kPanelStride, weights + sums_row, min(columns - first, uint(kPanelColumns)));
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }

  sums.write(inputs + sums_pair * kPanelStride + sums_row);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (uint i = own_start; has_pair && i < kPanelRows; i += 16)
    finish(call, pair, first_row + i, *fours_at(own_inputs + i));
}

}  // namespace msl
}  // namespace quern

QUERN_FORMAT_KERNEL(matrix_vector, ProductArguments)
QUERN_FORMAT_KERNEL(matrix_matrix, ProductArguments)
