// How a product stage of the decode kernel gets its inputs as f16.
//
// With one or two tokens, each block stages all of them for itself in shared memory. With more, that takes longer than
// a second trip through L2. The inputs are then pooled: some warp of the grid stages each tile in global memory.
#pragma once

#include "backends/cuda/decode/decode_block.cuh"
#include "backends/cuda/products/staged_tile.cuh"

namespace quern::cuda {

// A warp fetches this many column tiles of one token at once, since each fetch is a slow trip to a busy L2.
constexpr int kWarpFetches = 4;

template <bool kIsPooled>
class DecodeInputs {
 public:
  // `squares` is [token][column tile], for an RMS norm.
  __device__ DecodeInputs(const Worker& worker, int column_tiles, float* squares)
      : worker_(worker),
        stage_(worker.stage),
        product_(worker.stage.product),
        squares_(squares),
        column_tiles_(column_tiles),
        tokens_(worker.arguments.batch.tokens) {}

  // `tile` counts from the first that is staged.
  __device__ auto* staged(int tile) const {
    if constexpr (kIsPooled) {
      PooledInputs* const inputs = stage_.pool + tile;
      __builtin_assume(__isGlobal(inputs));
      return inputs;
    } else {
      return reinterpret_cast<StagedInput*>(worker_.scratch) + tile * tokens_;
    }
  }
  __device__ float* squares(int token) const { return squares_ + token * column_tiles_; }

  // All blocks do this first, even those without rows. The last have the fewest.
  __device__ __forceinline__ void fill_pool() const {
#pragma unroll 1
    for (uint32_t i = (worker_.warp + 1) * gridDim.x - 1 - blockIdx.x; i < column_tiles_ * kMaxDecodeTokens;
         i += kWorkerWarps * gridDim.x) {
      const int token = i % kMaxDecodeTokens, tile = i / kMaxDecodeTokens;
      if (token < tokens_) stage_own(token, 0, tile + 1, tile, 1);
    }
  }

  // The tiles from `first` to `end` are there once the block has synchronized.
  __device__ __forceinline__ void fetch(int first, int end) const {
    if constexpr (kIsPooled) {
#pragma unroll 1
      for (int start = worker_.warp * kWarpSize; start < end * kMaxDecodeTokens; start += kWorkerThreads) {
        // Lanes without a flag of their own read another's, so that the warp stays together.
        const int tile = min((start + lane_index()) / kMaxDecodeTokens, end - 1);
        const int token = min(lane_index() % kMaxDecodeTokens, tokens_ - 1);
        uint64_t flag;
        do {
          flag = read_published(stage_.pool_flags[tile * kMaxDecodeTokens + token]);
        } while (__any_sync(kAllLanes, flag >> 32 != stage_.index + 1));
        if (tile * kMaxDecodeTokens + token == start + lane_index())
          squares(token)[tile] = __uint_as_float(static_cast<uint32_t>(flag));
      }
    } else {
      const int bits = worker_.arguments.token_bits;
      const int token = worker_.warp & ((1 << bits) - 1), tile = first + (worker_.warp >> bits);
      if (token < tokens_ && tile < end) stage_own(token, first, end, tile, kWorkerWarps >> bits);
    }
  }

 private:
  __device__ __forceinline__ void stage_own(int token, int first, int end, int tile, int step) const {
    const auto stage_with = [&](auto has_rms_norm) {
      if (kIsPooled || tile + step >= end) {
        stage_tiles<1, has_rms_norm>(token, first, end, tile, step);
      } else {
        stage_tiles<kWarpFetches, has_rms_norm>(token, first, end, tile, step);
      }
    };
    if (uniform(product_.has_norm(NormKind::kRms))) {
      stage_with(std::true_type{});
    } else if (uniform(product_.takes_tiles_alone())) {
      stage_with(std::false_type{});
    } else {
      stage_finished(token, first, end, tile, step);
    }
  }

  // Stages tiles `tile`, `tile + step` and so on, of those from `first` to `end`.
  template <int kFetches, bool kHasRmsNorm>
  __device__ void stage_tiles(int token, int first, int end, int tile, int step) const {
    const Relay input = stage_.input;
    const int lane_start = tile * kTileColumns + 4 * lane_index();
    const int room = min(product_.columns, end * kTileColumns) - lane_start;
    const auto offset = [&](int i) { return i / 2 * step * kTileColumns + i % 2 * kSlabColumns; };
    const float* const source = input.at(token, lane_start);
    const float absent = input.tagged(0);
    float4 values[2 * kFetches], gains[2 * kFetches];
#pragma unroll
    for (int i = 0; i < 2 * kFetches; ++i) {
      values[i] = {absent, absent, absent, absent};
      Relay::peek_four_if(offset(i) < room, source + offset(i), values[i]);
      if constexpr (kHasRmsNorm) {
        gains[i] = __ldg(
            reinterpret_cast<const float4*>(product_.norm.gain + lane_start + (offset(i) < room ? offset(i) : 0)));
      }
    }
    for (bool is_waiting = true; is_waiting; is_waiting = __any_sync(kAllLanes, is_waiting)) {
      bool is_stale[2 * kFetches];
      is_waiting = false;
#pragma unroll
      for (int i = 0; i < 2 * kFetches; ++i) is_waiting |= is_stale[i] = input.staleness(values[i]) != 0;
#pragma unroll
      for (int i = 0; i < 2 * kFetches; ++i) Relay::peek_four_if(is_stale[i], source + offset(i), values[i]);
    }
#pragma unroll
    for (int i = 0; i < kFetches; ++i, tile += step) {
      if (i > 0 && tile >= end) break;
      TileInputs slabs = {input.untagged(values[2 * i]), input.untagged(values[2 * i + 1])};
      const float squares = kHasRmsNorm ? apply_gain(slabs, gains[2 * i], gains[2 * i + 1]) : 0;
      keep<kHasRmsNorm>(token, first, tile, slabs, squares);
    }
  }

  // For a layer norm, which needs the whole row first, and for gates.
  __device__ void stage_finished(int token, int first, int end, int tile, int step) const {
    const Relay input = stage_.input;
    const auto awaited = [&](auto use) {
      input.await(
          [&](auto fresh) { use([&](int column) { return fresh(Relay::peek_four(input.at(token, column))); }); });
    };
    RowStatistics row{};
    if (!product_.gates_input)
      awaited([&](auto load) { row = measure_row(product_.norm, product_.columns, WholeWarp{}, load); });
#pragma unroll 1
    for (; tile < end; tile += step) {
      TileInputs slabs;
      awaited([&](auto load) {
#pragma unroll
        for (int slab = 0; slab < 2; ++slab)
          slabs[slab] = finished_inputs(product_, row, input_column(tile, slab), load);
      });
      keep<false>(token, first, tile, slabs, 0);
    }
  }

  // A pooled tile's flag names the stage, and has the sum of squares.
  template <bool kHasSquares>
  __device__ __forceinline__ void keep(int token, int first, int tile, const TileInputs& slabs, float total) const {
    if constexpr (kIsPooled) {
      staged(tile)->store(ScaledInputs(slabs), token);
      __syncwarp();
      const uint64_t flag = static_cast<uint64_t>(stage_.index + 1) << 32 | __float_as_uint(total);
      if (lane_index() == 0) publish(stage_.pool_flags[tile * kMaxDecodeTokens + token], flag);
    } else {
      if (kHasSquares && lane_index() == 0) squares(token)[tile] = total;
      staged(tile - first)[token].store(ScaledInputs(slabs));
    }
  }

  const Worker& worker_;
  const DecodeStage& stage_;
  const Product& product_;
  float* const squares_;
  const int column_tiles_, tokens_;
};

}  // namespace quern::cuda
