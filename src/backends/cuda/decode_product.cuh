// A product stage of the decode kernel. Column tile c adds to partial sum c % 16, in order, and the partial sums are
// added in order too. So a token's result doesn't depend on how many other tokens there are.
#pragma once

#include "backends/cuda/layers.cuh"
#include "backends/cuda/tile.cuh"
#include "backends/cuda/weight_ring.cuh"

namespace quern::cuda {

// A warp fetches this many column tiles of one token at once, since each fetch is a slow trip to a busy L2.
constexpr int kWarpFetches = 4;

// One token's column tile as f16, times the power of two that fits it there.
struct StagedInput {
  uint4 runs[8][4];  // for each place in a quad
  float unscale;
  uint4 padding[3];  // against bank conflicts
};

using PartialSums = float2[kTilePairs];

// Where a product's arrays lie in the scratch space, which starts with StagedInput[column tile][token].
struct ProductScratch {
  int sums;     // PartialSums[row tile][partial sum][token]
  int squares;  // float[token][column tile], for an RMS norm
  int end;

  __host__ __device__ ProductScratch(const DecodeArguments& arguments, const DecodeStage& stage) {
    const int column_tiles = stage.product.matrix.column_tiles, tokens = arguments.batch.tokens;
    sums = min(column_tiles, arguments.fetch_tiles) * tokens * sizeof(StagedInput);
    squares = sums + min(stage.most_tiles, 1 << arguments.sweep_bits) * kWorkerWarps * tokens * sizeof(PartialSums);
    end = squares + tokens * column_tiles * sizeof(float);
  }
};

class DecodeProduct {
 public:
  // `chunk` counts the block's chunks of weights so far.
  __device__ DecodeProduct(const Worker& worker, WeightRing& ring, uint32_t& chunk)
      : worker_(worker),
        arguments_(worker.arguments),
        product_(worker.stage.product),
        ring_(ring),
        chunk_(chunk),
        layout_(arguments_, worker.stage),
        row_tiles_(uniform(product_.matrix.row_tiles)),
        column_tiles_(uniform(product_.matrix.column_tiles)),
        tokens_(arguments_.batch.tokens) {}

  __device__ void run() {
    const int sweep_tiles = gridDim.x << arguments_.sweep_bits;
    for (int first_row = blockIdx.x; first_row < row_tiles_; first_row += sweep_tiles) {
      sweep(first_row, min(row_tiles_, first_row + sweep_tiles));
    }
  }

 private:
  __device__ StagedInput& staged(int tile, int token) const {
    return reinterpret_cast<StagedInput*>(worker_.scratch)[tile * tokens_ + token];
  }
  __device__ PartialSums* partial_sums(int row, int partial) const {
    return reinterpret_cast<PartialSums*>(worker_.scratch + layout_.sums) + (row * kWorkerWarps + partial) * tokens_;
  }
  __device__ float* squares(int token) const {
    return reinterpret_cast<float*>(worker_.scratch + layout_.squares) + token * column_tiles_;
  }
  __device__ bool has_norm(NormKind kind) const { return product_.norm.gain != nullptr && product_.norm.kind == kind; }

  __device__ static void store_staged(const float4 (&values)[2], StagedInput& staged) {
    float largest = 0;
#pragma unroll
    for (int slab = 0; slab < 2; ++slab) {
      const float4 v = values[slab];
      largest = fmaxf(fmaxf(largest, fmaxf(fabsf(v.x), fabsf(v.y))), fmaxf(fabsf(v.z), fabsf(v.w)));
    }
    // The largest value lands just under 2^15.
    const uint32_t exponent = max(__reduce_max_sync(kAllLanes, __float_as_uint(largest)) >> 23, 32U);
    const float scale = __uint_as_float((127 + 127 + 14 - exponent) << 23);
    if (lane_index() == 0) staged.unscale = __uint_as_float((exponent - 14) << 23);
#pragma unroll
    for (int slab = 0; slab < 2; ++slab) {
      const float4 v = values[slab];
      uint4& run = staged.runs[slab * 4 + lane_index() % 8 / 2][lane_index() / 8];
      reinterpret_cast<uint2*>(&run)[lane_index() % 2] = {round_pair(v.x * scale, v.y * scale),
                                                          round_pair(v.z * scale, v.w * scale)};
    }
  }

  // Stages tiles `tile`, `tile + step` and so on, of those from `first` to `end`. An RMS norm's factor is applied to
  // the sums instead, so only a layer norm needs the whole row first.
  template <int kFetches, bool kHasNorm>
  __device__ void stage_tiles(int token, int first, int end, int tile, int step) const {
    const Relay input = worker_.stage.input;
    const int columns = min(product_.columns, end * kTileColumns);
    const auto column = [&](int i) {
      return (tile + i / 2 * step) * kTileColumns + i % 2 * kSlabColumns + 4 * lane_index();
    };
    const float* const row = input.at(token, 0);
    const float absent = input.tagged(0);
    float4 values[2 * kFetches], gains[2 * kFetches];
#pragma unroll
    for (int i = 0; i < 2 * kFetches; ++i) {
      values[i] = gains[i] = {absent, absent, absent, absent};
      if (column(i) >= columns) continue;
      values[i] = Relay::peek_four(row + column(i));
      if constexpr (kHasNorm) gains[i] = __ldg(reinterpret_cast<const float4*>(product_.norm.gain + column(i)));
    }
    const bool is_layer_norm = kHasNorm && uniform(product_.norm.kind == NormKind::kLayer);
    for (bool is_waiting = true; is_waiting; is_waiting = __any_sync(kAllLanes, is_waiting)) {
      bool is_stale[2 * kFetches];
      is_waiting = false;
#pragma unroll
      for (int i = 0; i < 2 * kFetches; ++i) is_waiting |= is_stale[i] = input.staleness(values[i]) != 0;
#pragma unroll
      for (int i = 0; i < 2 * kFetches; ++i) {
        if (is_stale[i]) values[i] = Relay::peek_four(row + column(i));
      }
    }
    if (is_layer_norm) {
      RowStatistics statistics;
      input.await([&](auto fresh) {
        statistics = measure_row(product_.norm, product_.columns, WholeWarp{},
                                 [&](int at) { return fresh(Relay::peek_four(row + at)); });
      });
#pragma unroll
      for (int i = 0; i < 2 * kFetches; ++i) {
        if (column(i) < columns)
          values[i] = normalized(values[i], statistics, gains[i], load_four(product_.norm.bias, column(i), 0));
        gains[i] = {1, 1, 1, 1};
      }
    }
#pragma unroll
    for (int i = 0; i < kFetches; ++i, tile += step) {
      if (i > 0 && tile >= end) break;
      float4 slabs[2] = {values[2 * i], values[2 * i + 1]};
      if constexpr (kHasNorm) {
        const float total = lanes_sum(sum_of_squares(slabs[0]) + sum_of_squares(slabs[1]));
        slabs[0] = times(slabs[0], gains[2 * i]), slabs[1] = times(slabs[1], gains[2 * i + 1]);
        if (lane_index() == 0) squares(token)[tile] = total;
      }
      store_staged(slabs, staged(tile - first, token));
    }
  }

  __device__ void stage_inputs(int first, int end) const {
    const int token = worker_.warp & ((1 << arguments_.token_bits) - 1);
    const int tile = first + (worker_.warp >> arguments_.token_bits), step = kWorkerWarps >> arguments_.token_bits;
    if (token >= tokens_ || tile >= end) return;
    const auto stage_with = [&](auto fetches) {
      if (uniform(product_.norm.gain != nullptr)) {
        stage_tiles<fetches, true>(token, first, end, tile, step);
      } else {
        stage_tiles<fetches, false>(token, first, end, tile, step);
      }
    };
    if (tile + step >= end) {
      stage_with(std::integral_constant<int, 1>{});
    } else {
      stage_with(std::integral_constant<int, kWarpFetches>{});
    }
  }

  // Adds a tile to the lane's totals, for its pair of rows and its two tokens.
  template <class Block>
  __device__ void multiply(const std::byte* tile, int input_tile, float2 (&totals)[2]) const {
    const uint4* runs = &staged(input_tile, min(quad_index(), tokens_ - 1)).runs[0][place_in_quad()];
    float sums[2][4] = {};  // two chains, to hide the latency of mma
    unrolled<kTileQuarters>([&](auto quarter) {
      QuarterFragments weights;
      read_quarter<Block, quarter>(tile, weights);
#pragma unroll
      for (int step = 0; step < kQuarterSteps; step += 2) {
        const uint4 run = runs[(quarter * 2 + step / 2) * 4];
        mma(sums[0], weights[step], run.x, run.y);
        mma(sums[1], weights[step + 1], run.z, run.w);
      }
    });
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float unscale = staged(input_tile, min(2 * place_in_quad() + i, tokens_ - 1)).unscale;
      totals[i] = {fmaf(sums[0][i] + sums[1][i], unscale, totals[i].x),
                   fmaf(sums[0][2 + i] + sums[1][2 + i], unscale, totals[i].y)};
    }
  }

  // Takes this warp's share of the column tiles from `first` to `end`, in the sweep's row tile `row`.
  template <class Block>
  __device__ void multiply_row(int row, int first, int end) const {
    const int member = worker_.warp % kTeamWarps;
    // Teams swap from row to row, which keeps both busy when the chunks are odd in number.
    const int skipped = (worker_.warp / kTeamWarps + row + first / kTeamWarps) % 2;
    const int first_tile = first + skipped * kTeamWarps + member;
    PartialSums* const sums = partial_sums(row, first_tile % kWorkerWarps) + 2 * place_in_quad();
    const auto is_mine = [&](int i) { return first_tile < end && 2 * place_in_quad() + i < tokens_; };
    float2 totals[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (first_tile >= kWorkerWarps && is_mine(i)) totals[i] = sums[i][quad_index()];
    }
    uint32_t chunk = chunk_ + skipped;
#pragma unroll 1
    for (int tile = first_tile; tile - member < end; tile += kWorkerWarps, chunk += 2) {
      const std::byte* tiles = ring_.acquire(chunk);
      if (tile < end) multiply<Block>(tiles + member * TileLayout<Block>::kBytes, tile - first, totals);
      ring_.release(chunk);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (is_mine(i)) sums[i][quad_index()] = totals[i];
    }
  }

  __device__ void multiply_rows(int first_row, int end_row, int first, int end) {
    for (int row_tile = first_row, row = 0; row_tile < end_row;) {
      const MatrixPart& part = product_.matrix.part_of(row_tile);
      const int part_end = uniform(min(end_row, part.end_row_tile));
      visit_tile_format(uniform(part.format), [&]<class Block>(std::type_identity<Block>) {
#pragma unroll 1
        for (; row_tile < part_end; row_tile += gridDim.x, ++row) {
          multiply_row<Block>(row, first, end);
          chunk_ += divide_up<uint32_t>(end - first, kTeamWarps);
        }
      });
    }
  }

  __device__ float2 total_of(int row, int token, int pair) const {
    float2 total{};
#pragma unroll
    for (int partial = 0; partial < kWorkerWarps; ++partial) {
      const float2 sums = partial < column_tiles_ ? partial_sums(row, partial)[token][pair] : float2{};
      total = {total.x + sums.x, total.y + sums.y};
    }
    return total;
  }

  // The eight threads that finish a tile for a token share this work.
  __device__ float input_factor(int token, int pair) const {
    if (!has_norm(NormKind::kRms)) return 1;
    float total = 0;
#pragma unroll 1
    for (int tile = pair; tile < column_tiles_; tile += kTilePairs) total += squares(token)[tile];
    return inverse_deviation(lanes_sum<kTilePairs>(total), product_.columns, product_.norm);
  }

  __device__ void sweep(int first_row, int end_row) {
    // What this thread will finish. Its loads are issued first, so that they cost no time later.
    const int pair = threadIdx.x % kTilePairs, row = threadIdx.x / kTilePairs & ((1 << arguments_.sweep_bits) - 1);
    const int token = threadIdx.x / kTilePairs >> arguments_.sweep_bits, row_tile = first_row + row * gridDim.x;
    const bool finishes = token < tokens_ && row_tile < end_row;
    // The same thread adds to the same elements in every stage, so they need no tags and stay exact.
    const auto residual = [&] {
      return reinterpret_cast<float2*>(arguments_.batch.residual + token * arguments_.batch.residual_stride) +
             row_tile * kTilePairs + pair;
    };
    float4 factors{};
    float2 earlier{};
    if (finishes) factors = __ldg(product_.matrix.pairs + row_tile * kTilePairs + pair);
    if (finishes && product_.epilogue == Epilogue::kAccumulate) earlier = *residual();

    for (int first = 0; first < column_tiles_; first += arguments_.fetch_tiles) {
      const int end = min(column_tiles_, first + arguments_.fetch_tiles);
      // A later sweep finds its inputs staged, if they all fit.
      if (first_row == blockIdx.x || end - first < column_tiles_) {
        stage_inputs(first, end);
        Worker::sync();
        if (first == 0 && first_row == blockIdx.x) worker_.note(Moment::kInputArrived);
      }
      multiply_rows(first_row, end_row, first, end);
      Worker::sync();
    }
    worker_.note(Moment::kSummed);

    if (__any_sync(kAllLanes, finishes)) {
      const float2 result = finish_pair(total_of(finishes ? row : 0, token, pair), input_factor(token, pair), factors);
      const Relay output = worker_.stage.output;
      const Epilogue epilogue = product_.epilogue;
      const auto send = [&](int second, auto values) {
        if (finishes) output.send(token, output_of(epilogue, row_tile, pair, second), values);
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
};

}  // namespace quern::cuda
