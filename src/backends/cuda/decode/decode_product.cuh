// A product stage of the decode kernel. Each warp has one of the partial sums (stage.h).
#pragma once

#include <algorithm>

#include "backends/cuda/decode/decode_inputs.cuh"
#include "backends/cuda/decode/weight_ring.cuh"

namespace quern::cuda {

static_assert(kWorkerWarps == kPartialSums);

// Of one row tile and token, padded against bank conflicts.
using PartialSums = float2[kWorkerWarps + 1][kTilePairs];

// Where a product's arrays lie in the scratch space, which starts with its inputs unless they are pooled.
struct ProductScratch {
  int sums;     // PartialSums[row tile][token]
  int squares;  // float[token][column tile], for an RMS norm
  int end;

  __host__ __device__ ProductScratch(const DecodeShape& shape, int tokens, const DecodeStage& stage, bool is_pooled) {
    const int column_tiles = stage.product.matrix.column_tiles;
    sums = is_pooled ? 0 : std::min(column_tiles, shape.fetch_tiles) * tokens * sizeof(StagedInput);
    squares = sums + std::min(stage.most_tiles, 1 << shape.sweep_bits) * tokens * sizeof(PartialSums);
    end = squares + tokens * column_tiles * sizeof(float);
  }
};

template <bool kHasExperts, bool kIsPooled>
class DecodeProduct {
 public:
  // `chunk` counts the block's chunks of weights so far.
  __device__ DecodeProduct(const Worker& worker, WeightRing& ring, uint32_t& chunk)
      : worker_(worker),
        arguments_(worker.arguments),
        product_(worker.stage.product),
        ring_(ring),
        chunk_(chunk),
        layout_(arguments_, arguments_.batch.tokens, worker.stage, kIsPooled),
        row_tiles_(uniform(product_.matrix.row_tiles)),
        column_tiles_(uniform(product_.matrix.column_tiles)),
        tokens_(arguments_.batch.tokens),
        inputs_(worker, column_tiles_, reinterpret_cast<float*>(worker.scratch + layout_.squares)) {}

  __device__ __forceinline__ void run() {
    // The last warp is the likeliest to have no inputs to stage.
    if (kHasExperts && worker_.warp == kWorkerWarps - 1 && blockIdx.x < uniform(worker_.stage.routing_blocks))
      ring_.route.choose(worker_.stage);
    if constexpr (kIsPooled) inputs_.fill_pool();
    operand_ = {};
    const int sweep_tiles = gridDim.x << arguments_.sweep_bits;
    // Only the first blocks have a tile in the last row of blocks.
    int rows = uniform(worker_.stage.most_tiles);
    rows -= blockIdx.x + (rows - 1) * gridDim.x >= row_tiles_ ? 1 : 0;
    for (int first_row = blockIdx.x; rows > 0; first_row += sweep_tiles, rows -= sweep_rows_) {
      sweep_rows_ = min(rows, 1 << arguments_.sweep_bits);
      sweep(first_row, min(row_tiles_, first_row + sweep_tiles));
    }
  }

 private:
  __device__ PartialSums* partial_sums(int row) const {
    return reinterpret_cast<PartialSums*>(worker_.scratch + layout_.sums) + row * tokens_;
  }

  // Each team takes half of the band's columns. If there is only one half, each takes every other row of it.
  __device__ __forceinline__ void multiply_band(int first_row, int end_row, int first, int end, int first_staged) {
    const int team = worker_.warp >> 3, member = worker_.warp & (kTeamWarps - 1);
    static_assert(kTeamWarps == 1 << 3);
    const bool is_wide = end - first > kTeamWarps;
    const int tile = first + (is_wide ? worker_.warp : member), row_step = is_wide ? 1 : 2, row = is_wide ? 0 : team;
    if (!is_wide && first != first_staged) Worker::sync();  // the second team takes over sums of the first
    // Pooled inputs are slow to load, so a lone band's last through all sweeps.
    if (!kIsPooled || first_row == blockIdx.x || column_tiles_ > kBandTiles)
      operand_ = StagedOperand(inputs_.staged(min(tile, end - 1) - first_staged), tokens_);
    float2* sums = &partial_sums(row)[2 * place_in_quad()][tile & (kWorkerWarps - 1)][quad_index()];
    constexpr int kTokenStride = sizeof(PartialSums) / sizeof(float2);
    const int sums_step = row_step * tokens_ * kTokenStride, tile_step = row_step * gridDim.x;
    const bool has_token[2] = {2 * place_in_quad() < tokens_, 2 * place_in_quad() + 1 < tokens_};

    uint32_t chunk = chunk_ + team;
    chunk_ += sweep_rows_ * (is_wide ? 2 : 1);
    for (int row_tile = first_row + row * gridDim.x; row_tile < end_row;) {
      const MatrixPart& part = product_.matrix.part_of(row_tile);
      const int part_end = uniform(min(end_row, part.end_row_tile));
      visit_tile_format(uniform(part.format), [&]<class Block>(std::type_identity<Block>) QUERN_INLINE {
        const std::byte* codebook = ring_.bytes() + arguments_.ring_bytes + uniform(part.codebook_at);
#pragma unroll 1
        do {
          float2 totals[2] = {};
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            if (has_token[i] && tile >= kWorkerWarps) totals[i] = sums[i * kTokenStride];
          }
          const std::byte* tiles = ring_.acquire(chunk);
          if (tile < end) operand_.multiply<Block>({tiles + member * TileLayout<Block>::kBytes, codebook}, totals);
          ring_.release(chunk);
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            if (has_token[i]) sums[i * kTokenStride] = totals[i];
          }
          chunk += 2, sums += sums_step, row_tile += tile_step;
        } while (row_tile < part_end);
      });
    }
  }

  __device__ float2 total_of(int row, int token, int pair) const {
    float2 sums[kPartialSums] = {};
    const auto load_team = [&](int team) QUERN_INLINE {
#pragma unroll
      for (int i = team * kTeamWarps; i < (team + 1) * kTeamWarps; ++i) sums[i] = partial_sums(row)[token][i][pair];
    };
    load_team(0);
    if (column_tiles_ > kTeamWarps) load_team(1);
    const int splits = uniform(product_.splits);
    unrolled<std::bit_width(unsigned{kMaxSplits})>([&](auto bits) QUERN_INLINE {
      constexpr int kSplits = 1 << bits;
      if (splits != kSplits) return;
#pragma unroll
      for (int i = kSplits; i < kPartialSums; ++i) sums[i % kSplits] = plus(sums[i % kSplits], sums[i]);
#pragma unroll
      for (int i = 1; i < kSplits; ++i) sums[0] = plus(sums[0], sums[i]);
    });
    return sums[0];
  }

  __device__ const float4* down_factors(int place, int row_tile, int pair) const {
    return product_.matrix.pair(row_tile * kTilePairs + pair, ring_.route.choices[place].expert);
  }

  // Those of gate and up rows, which belong to one expert. A down row has too many to hold.
  __device__ void fetch_expert_factors(int row_tile, int pair, float4& factors) const {
    if (product_.epilogue == Epilogue::kAccumulate) return prefetch_line(down_factors(pair, row_tile, 0));
    const int bits = product_.routing.place_bits(), expert = ring_.route.choices[row_tile & ((1 << bits) - 1)].expert;
    factors = __ldg(product_.matrix.pair((expert * (row_tiles_ >> bits) + (row_tile >> bits)) * kTilePairs + pair));
  }

  __device__ float2 total_of_experts(int row, int row_tile, int pair) const {
    float4 factors[kMaxUsedExperts];
#pragma unroll
    for (int place = 0; place < kMaxUsedExperts; ++place) factors[place] = __ldg(down_factors(place, row_tile, pair));
    const int places = product_.routing.places(), used = uniform(product_.routing.used);
    float2 total{};
#pragma unroll
    for (int place = 0; place < kMaxUsedExperts; ++place) {
      if (place >= used) break;
      float2 sums = partial_sums(row)[0][place][pair];
#pragma unroll 1
      for (int i = place + places; i < min(column_tiles_, kPartialSums); i += places)
        sums = plus(sums, partial_sums(row)[0][i][pair]);
      total = add_expert(total, finish_pair(sums, 1, factors[place]), ring_.route.choices[place].weight);
    }
    return total;
  }

  __device__ __forceinline__ void sweep(int first_row, int end_row) {
    // What this thread will finish.
    const int pair = thread_index() % kTilePairs, row = thread_index() / kTilePairs >> arguments_.token_bits;
    const int token = thread_index() / kTilePairs & ((1 << arguments_.token_bits) - 1),
              row_tile = first_row + row * gridDim.x;
    const bool finishes = token < tokens_ && row_tile < end_row;
    // The same thread adds to the same elements in every stage, so they need no tags and stay exact.
    const auto residual = [&] {
      return reinterpret_cast<float2*>(arguments_.batch.residual + token * arguments_.batch.residual_stride) +
             row_tile * kTilePairs + pair;
    };
    const bool is_routed = kHasExperts && uniform(product_.is_routed());
    if (finishes && !is_routed) prefetch_line(product_.matrix.pair(row_tile * kTilePairs + pair));
    float4 factors;
    float2 earlier;
    int first = 0;
    do {
      const int end = min(column_tiles_, first + arguments_.fetch_tiles);
      // A later sweep finds its inputs staged, if they all fit.
      if (first_row == blockIdx.x || end - first < column_tiles_) inputs_.fetch(first, end);
      // These arrive during the multiplies. Loaded any sooner, they would be spilled, which costs a trip to L2.
      factors = finishes && !is_routed ? __ldg(product_.matrix.pair(row_tile * kTilePairs + pair)) : float4{};
      earlier = finishes && product_.epilogue == Epilogue::kAccumulate ? *residual() : float2{};
      Worker::sync();
      if (is_routed && finishes) fetch_expert_factors(row_tile, pair, factors);
      if (first == 0 && first_row == blockIdx.x) worker_.note(Moment::kInputArrived);
      for (int band = first; band < end; band += kBandTiles)
        multiply_band(first_row, end_row, band, min(end, band + kBandTiles), first);
      Worker::sync();
      first = end;
    } while (first < column_tiles_);
    worker_.note(Moment::kSummed);

    if (__any_sync(kAllLanes, finishes)) {
      const Epilogue epilogue = product_.epilogue;
      const bool adds_experts = is_routed && uniform(epilogue) == Epilogue::kAccumulate;
      const float2 result =
          adds_experts ? total_of_experts(finishes ? row : 0, finishes ? row_tile : 0, pair)
                       : finish_pair(total_of(finishes ? row : 0, finishes ? token : 0, pair),
                                     deferred_norm_factor(product_, inputs_.squares(min(token, tokens_ - 1))), factors);
      const Relay output = worker_.stage.output;
      const int place_bits = is_routed && !adds_experts ? product_.routing.place_bits() : 0;
      const auto send = [&](int second, auto values) {
        // Each expert's column tiles take turns in the next product.
        const uint32_t own = output_of(epilogue, row_tile >> place_bits, pair, second),
                       place = row_tile & ((1 << place_bits) - 1);
        if (finishes)
          output.send(token, ((own / kTileColumns << place_bits) + place) * kTileColumns + own % kTileColumns, values);
      };
      if (epilogue == Epilogue::kGate) {
        send(0, activate(product_.activation, result.x) * result.y);
      } else if (epilogue == Epilogue::kActivate) {
        send(0, activate(product_.activation, result.x));
        send(1, activate(product_.activation, result.y));
      } else {
        const float2 sum{result.x + earlier.x, result.y + earlier.y};
        send(0, sum);
        if (finishes && epilogue == Epilogue::kAccumulate) *residual() = sum;
      }
    }
    Worker::sync();
  }

  const Worker& worker_;
  const DecodeArguments& arguments_;
  const Product& product_;
  WeightRing& ring_;
  uint32_t& chunk_;
  const ProductScratch layout_;
  const int row_tiles_, column_tiles_, tokens_;
  const DecodeInputs<kIsPooled> inputs_;
  StagedOperand operand_;
  int sweep_rows_ = 0;
};

}  // namespace quern::cuda
