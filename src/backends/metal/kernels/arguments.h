// What the host hands to each kernel, and the sizes that both must agree on. This compiles as C++ and as Metal.
#pragma once

#include "backends/arithmetic.h"
#include "formats/portable.h"
#include "quern/data_type.h"

namespace quern {
namespace msl {

// A place in a buffer as the GPU sees it, or null.
#ifdef __METAL_VERSION__
using Address = device uint8_t*;
#else
enum class Address : uint64_t {};
#endif

QUERN_CONSTANT int kLanes = 32;  // of a simdgroup
QUERN_CONSTANT int kMaxThreads = 256;

QUERN_PORTABLE constexpr int64_t divide_up(int64_t count, int64_t each) { return (count + each - 1) / each; }

// A tensor of four dimensions, or none if it has no data.
struct View {
  Address data;
  int64_t strides[4];
  DataType type;
};

// Elements

QUERN_CONSTANT int kMaxAxes = 9;
QUERN_CONSTANT int kThreadFours = 4;

// A walk over three tensors, four elements a step. The first axis is the row, along which those four lie.
struct Walk {
  View out, a, b;  // only the last of their own strides counts
  int64_t columns, steps;
  int64_t sizes[kMaxAxes], out_strides[kMaxAxes], a_strides[kMaxAxes], b_strides[kMaxAxes];
  int axes;
};

struct ElementwiseArguments {
  Walk walk;
  Arithmetic arithmetic;
  float factor;
};

// Rows

QUERN_CONSTANT int kReductionBytes = kMaxThreads / kLanes * 4;

struct NormArguments {
  View x, out, gain, bias;
  int64_t shape[4];
  float epsilon;
  bool is_centred;
};

struct ScoresArguments {
  View scores, out, mask;
  int64_t shape[4], past;
  float scale, alibi_max_bias;
  bool is_causal, takes_softmax;
};

QUERN_CONSTANT int kRopeHeads = 4;  // that share a thread's sines

struct RopeArguments {
  View x, out, positions, factors;
  View turns;  // [2, pairs]: turns a position, and what rounding them to F32 lost
  int64_t shape[4], pairs;
  int64_t pieces;  // of a head: each is four pairs, or else four elements that are only copied
  float magnitude;
  bool is_adjacent;
};

struct TopKArguments {
  View x, values, indexes;
  int64_t shape[4], k;
  // For a merge. Each has a key for every element of x.
  Address from, to;
  int64_t run;
};

// Blocks and tiles

QUERN_CONSTANT int kSliceColumns = 32;
QUERN_CONSTANT int kTileRows = 4;

struct BlockView {
  Address data;
  int64_t strides[4];  // in bytes
};

struct DequantizeArguments {
  BlockView blocks;
  View ids, out;  // with ids, rows are picked from `table_rows`
  int64_t shape[4], table_rows;
};

struct PackArguments {
  BlockView blocks;
  Address tiles;
  int64_t shape[4];
};

// Products. A pair is a row of x with its row of the output.

QUERN_CONSTANT int kSimdgroupTiles = 2;  // of a matrix-vector product

QUERN_CONSTANT int kBatchPairs = 32;  // of a matrix-matrix product's threadgroup, which has kPanelRows rows
QUERN_CONSTANT int kPanelRows = 64;
QUERN_CONSTANT int kPanelColumns = 64;
QUERN_CONSTANT int kPanelStride = kPanelColumns + 8;  // which spreads the rows of a matrix over the banks
QUERN_CONSTANT int kPanelThreads = 4 * kLanes;

QUERN_CONSTANT int kLevelTableBytes = 16 * 4;
QUERN_CONSTANT int kPanelBytes = kLevelTableBytes + (kPanelColumns + kBatchPairs) * kPanelStride * 4;

// Up to kBatchPairs neighbours in the sorted order.
struct ExpertBatch {
  int64_t expert, first, count;
};

struct SortArguments {
  View ids;
  Address order, batches;  // int64_t and ExpertBatch
  int64_t slots, pairs, experts;
};

struct ProductArguments {
  Address tiles;
  View x;  // F32, with dense rows
  View out, bias, ids;
  Address order, batches;  // from the sort, for experts in the matrix-matrix form
  int64_t shape[4];        // of the weights
  int64_t sharing[3];      // how many neighbours share a matrix, along each of the first dimensions of x
  int64_t pairs;
  bool accumulates;
};

struct MixArguments {
  View parts, weights, out;  // [tokens, slots, columns], [tokens, slots] and [tokens, columns]
  int64_t tokens, slots, columns;
};

// Attention

QUERN_CONSTANT int kPageSlots = 64;
QUERN_CONSTANT int kMaxHeadSize = 256;
QUERN_CONSTANT int kCacheBlock = 32;  // elements that share a scale in Q8_0
QUERN_CONSTANT int64_t kMaxPositions = 0x7fffffff;

// The keys or the values of one head on one page.
QUERN_PORTABLE constexpr int64_t cache_part_bytes(bool is_quantized, int head_size) {
  const int64_t elements = divide_up(head_size, 4) * 4;
  return kPageSlots * (is_quantized ? elements + 2 * divide_up(head_size, kCacheBlock) : 2 * elements);
}

struct Cache {
  Address data;
  View table, starts;
  int64_t pages, table_width;
  int heads, head_size;
  bool is_quantized;
};

struct StoreArguments {
  Cache cache;
  View keys, values;
  int64_t sequences, tokens;
};

QUERN_CONSTANT int kAttentionThreads = 4 * kLanes;
QUERN_CONSTANT int kMaxSplits = 16;
QUERN_CONSTANT int kOneQueryBytes = (kMaxHeadSize + 2 * kLanes) * 4;  // for each simdgroup
QUERN_CONSTANT int kGroupQueries = 32;                                // of a threadgroup for many
QUERN_CONSTANT int kSheetFloats = 8 * 32 + 8 * 8;                     // each of its simdgroups' own

QUERN_PORTABLE constexpr int keys_at_once(int most_head_size) { return most_head_size > 128 ? 16 : 32; }
QUERN_PORTABLE constexpr int key_stride(int most_head_size) { return most_head_size + 8; }
QUERN_PORTABLE constexpr int many_queries_bytes(int most_head_size) {
  return (keys_at_once(most_head_size) * key_stride(most_head_size) + kGroupQueries / 8 * kSheetFloats) * 4;
}

struct AttentionArguments {
  Cache cache;
  View queries, out, mask, sinks, lengths;
  Address partials;  // for each query and split, a float4 with the highest score and the total, and then the sums
  int64_t sequences, tokens, heads, window, mask_width;
  int splits;
  float scale, soft_cap, alibi_max_bias;
  bool is_causal;
};

// The device's limits

QUERN_CONSTANT int kPeakReads = 16;       // of 16 bytes, for each thread
QUERN_CONSTANT int kPeakProducts = 2048;  // of 8 x 8 matrices, for each simdgroup

QUERN_CONSTANT int kPeakBytes = 8 * 64 * 4;  // for each simdgroup

struct PeakArguments {
  Address from, sink;
};

}  // namespace msl
}  // namespace quern
