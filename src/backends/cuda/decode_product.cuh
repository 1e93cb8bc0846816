// A product stage of the decode kernel. Column tile c adds to partial sum c % 16, in order, and the partial sums are
// added in order too. So a token's result doesn't depend on how many other tokens there are.
#pragma once

#include <algorithm>

#include "backends/cuda/layers.cuh"
#include "backends/cuda/tile.cuh"
#include "backends/cuda/weight_ring.cuh"

namespace quern::cuda {

// A warp fetches this many column tiles of one token at once, since each fetch is a slow trip to a busy L2.
constexpr int kWarpFetches = 4;

// One token's column tile as f16, times the power of two that fits it there.
struct StagedInput {
  uint4 runs[8][4];                         // for each place in a quad
  alignas(8) half means[4][kTileQuarters];  // the same
  float unscale;
  uint4 padding;  // against bank conflicts
};

// Of one row tile and token, padded against bank conflicts.
using PartialSums = float2[kWorkerWarps + 1][kTilePairs];

// Where a product's arrays lie in the scratch space, which starts with StagedInput[column tile][token].
struct ProductScratch {
  int sums;     // PartialSums[row tile][token]
  int squares;  // float[token][column tile], for an RMS norm
  int end;

  __host__ __device__ ProductScratch(const DecodeArguments& arguments, const DecodeStage& stage) {
    const int column_tiles = stage.product.matrix.column_tiles, tokens = arguments.batch.tokens;
    sums = std::min(column_tiles, arguments.traversal.fetch_tiles) * tokens * sizeof(StagedInput);
    squares = sums + std::min(stage.most_tiles, 1 << arguments.traversal.sweep_bits) * tokens * sizeof(PartialSums);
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
    const int sweep_tiles = gridDim.x << arguments_.traversal.sweep_bits;
    // Only the first blocks have a tile in the last row of blocks.
    int rows = uniform(worker_.stage.most_tiles);
    rows -= blockIdx.x + (rows - 1) * gridDim.x >= row_tiles_ ? 1 : 0;
    for (int first_row = blockIdx.x; rows > 0; first_row += sweep_tiles, rows -= sweep_rows_) {
      sweep_rows_ = min(rows, 1 << arguments_.traversal.sweep_bits);
      sweep(first_row, min(row_tiles_, first_row + sweep_tiles));
    }
  }

 private:
  __device__ StagedInput& staged(int tile, int token) const {
    return reinterpret_cast<StagedInput*>(worker_.scratch)[tile * tokens_ + token];
  }
  __device__ PartialSums* partial_sums(int row) const {
    return reinterpret_cast<PartialSums*>(worker_.scratch + layout_.sums) + row * tokens_;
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
      const float sum = lanes_sum<4>((v.x + v.y) + (v.z + v.w));
      if (place_in_quad() == 0) staged.means[lane_index() / 8][2 * slab + quad_index() % 2] = sum * (scale / 16);
      uint4& run = staged.runs[slab * 4 + lane_index() % 8 / 2][lane_index() / 8];
      reinterpret_cast<uint2*>(&run)[lane_index() % 2] = {round_pair(v.x * scale, v.y * scale),
                                                          round_pair(v.z * scale, v.w * scale)};
    }
  }

  // Stages tiles `tile`, `tile + step` and so on, of those from `first` to `end`. An RMS norm's factor is applied to
  // the sums instead.
  template <int kFetches, bool kHasRmsNorm>
  __device__ void stage_tiles(int token, int first, int end, int tile, int step) const {
    const Relay input = worker_.stage.input;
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
      float4 slabs[2] = {input.untagged(values[2 * i]), input.untagged(values[2 * i + 1])};
      if constexpr (kHasRmsNorm) {
        const float total = lanes_sum(sum_of_squares(slabs[0]) + sum_of_squares(slabs[1]));
        slabs[0] = times(slabs[0], gains[2 * i]), slabs[1] = times(slabs[1], gains[2 * i + 1]);
        if (lane_index() == 0) squares(token)[tile] = total;
      }
      store_staged(slabs, staged(tile - first, token));
    }
  }

  // A layer norm needs the whole row first.
  __device__ void stage_layer_norm(int token, int first, int end, int tile, int step) const {
    const Relay input = worker_.stage.input;
    const DeviceNorm& norm = product_.norm;
    const auto load = [&](int column) { return Relay::peek_four(input.at(token, column)); };
    RowStatistics row;
    input.await([&](auto fresh) {
      row = measure_row(norm, product_.columns, WholeWarp{}, [&](int column) { return fresh(load(column)); });
    });
#pragma unroll 1
    for (; tile < end; tile += step) {
      float4 slabs[2];
#pragma unroll
      for (int slab = 0; slab < 2; ++slab) {
        const int column = tile * kTileColumns + slab * kSlabColumns + 4 * lane_index();
        slabs[slab] = normalized(column < product_.columns ? input.untagged(load(column)) : float4{}, row,
                                 load_four(norm.gain, column, 1), load_four(norm.bias, column, 0));
      }
      store_staged(slabs, staged(tile - first, token));
    }
  }

  __device__ void stage_inputs(int first, int end) const {
    const int token = worker_.warp & ((1 << arguments_.token_bits) - 1);
    const int tile = first + (worker_.warp >> arguments_.token_bits), step = kWorkerWarps >> arguments_.token_bits;
    if (token >= tokens_ || tile >= end) return;
    const auto stage_with = [&](auto has_rms_norm) {
      if (tile + step >= end) {
        stage_tiles<1, has_rms_norm>(token, first, end, tile, step);
      } else {
        stage_tiles<kWarpFetches, has_rms_norm>(token, first, end, tile, step);
      }
    };
    if (uniform(has_norm(NormKind::kRms))) {
      stage_with(std::true_type{});
    } else if (uniform(product_.norm.gain == nullptr)) {
      stage_with(std::false_type{});
    } else {
      stage_layer_norm(token, first, end, tile, step);
    }
  }

  // A staged column tile as the second operand of mma.
  struct Operand {
    uint4 runs[8];
    uint2 means;
    float unscale[2];  // for the two tokens whose sums this lane gets
  };

  __device__ Operand read_operand(int tile) const {
    Operand operand;
#pragma unroll
    for (int i = 0; i < 8; ++i) operand.runs[i] = staged(tile, min(quad_index(), tokens_ - 1)).runs[i][place_in_quad()];
#pragma unroll
    for (int i = 0; i < 2; ++i) operand.unscale[i] = staged(tile, min(2 * place_in_quad() + i, tokens_ - 1)).unscale;
    operand.means =
        *reinterpret_cast<const uint2*>(staged(tile, min(quad_index(), tokens_ - 1)).means[place_in_quad()]);
    return operand;
  }

  // Adds a tile to the lane's totals, for its pair of rows and its two tokens.
  template <class Block>
  __device__ static void multiply(const std::byte* tile, const Operand& operand, float2 (&totals)[2]) {
    float sums[4] = {};
    unrolled<kTileQuarters>([&](auto quarter) {
      QuarterFragments weights;
      read_quarter<Block, quarter, CentredOffsets::kLeftOut>(tile, weights);
#pragma unroll
      for (int step = 0; step < kQuarterSteps; ++step) {
        const uint4& run = operand.runs[quarter * 2 + step / 2];
        mma(sums, weights[step], word_of(run, step % 2 * 2), word_of(run, step % 2 * 2 + 1));
      }
    });
    if constexpr (TileLayout<Block>::kIsCentred) {
      uint32_t offsets[4];
      read_centred_offsets<Block>(tile, offsets);
      mma(sums, offsets, operand.means.x, operand.means.y);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      totals[i] = {fmaf(sums[i], operand.unscale[i], totals[i].x), fmaf(sums[2 + i], operand.unscale[i], totals[i].y)};
    }
  }

  // Each team takes half of the band's columns. If there is only one half, each takes every other row of it.
  __device__ void multiply_band(int first_row, int end_row, int first, int end, int first_staged) {
    const int team = worker_.warp >> 3, member = worker_.warp & (kTeamWarps - 1);
    static_assert(kTeamWarps == 1 << 3);
    const bool is_wide = end - first > kTeamWarps;
    const int tile = first + (is_wide ? worker_.warp : member), row_step = is_wide ? 1 : 2, row = is_wide ? 0 : team;
    if (!is_wide && first != first_staged) Worker::sync();  // the second team takes over sums of the first
    const Operand operand = read_operand(min(tile, end - 1) - first_staged);
    float2* sums = &partial_sums(row)[2 * place_in_quad()][tile & (kWorkerWarps - 1)][quad_index()];
    constexpr int kTokenStride = sizeof(PartialSums) / sizeof(float2);
    const int sums_step = row_step * tokens_ * kTokenStride, tile_step = row_step * gridDim.x;
    const bool has_token[2] = {2 * place_in_quad() < tokens_, 2 * place_in_quad() + 1 < tokens_};

    uint32_t chunk = chunk_ + team;
    chunk_ += sweep_rows_ * (is_wide ? 2 : 1);
    for (int row_tile = first_row + row * gridDim.x; row_tile < end_row;) {
      const MatrixPart& part = product_.matrix.part_of(row_tile);
      const int part_end = uniform(min(end_row, part.end_row_tile));
      visit_tile_format(uniform(part.format), [&]<class Block>(std::type_identity<Block>) {
#pragma unroll 1
        do {
          float2 totals[2] = {};
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            if (has_token[i] && tile >= kWorkerWarps) totals[i] = sums[i * kTokenStride];
          }
          const std::byte* tiles = ring_.acquire(chunk);
          if (tile < end) multiply<Block>(tiles + member * TileLayout<Block>::kBytes, operand, totals);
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
    float2 total{};
    const auto add_team = [&](int team) {
#pragma unroll
      for (int member = 0; member < kTeamWarps; ++member) {
        const float2 sums = partial_sums(row)[token][team * kTeamWarps + member][pair];
        total = {total.x + sums.x, total.y + sums.y};
      }
    };
    add_team(0);
    if (column_tiles_ > kTeamWarps) add_team(1);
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
    // What this thread will finish.
    const int pair = threadIdx.x % kTilePairs,
              row = threadIdx.x / kTilePairs & ((1 << arguments_.traversal.sweep_bits) - 1);
    const int token = threadIdx.x / kTilePairs >> arguments_.traversal.sweep_bits,
              row_tile = first_row + row * gridDim.x;
    const bool finishes = token < tokens_ && row_tile < end_row;
    // The same thread adds to the same elements in every stage, so they need no tags and stay exact.
    const auto residual = [&] {
      return reinterpret_cast<float2*>(arguments_.batch.residual + token * arguments_.batch.residual_stride) +
             row_tile * kTilePairs + pair;
    };
    if (finishes)
      asm volatile("prefetch.global.L2 [%0];" : : "l"(product_.matrix.pairs + row_tile * kTilePairs + pair));
    float4 factors;
    float2 earlier;
    int first = 0;
    do {
      const int end = min(column_tiles_, first + arguments_.traversal.fetch_tiles);
      // A later sweep finds its inputs staged, if they all fit.
      if (first_row == blockIdx.x || end - first < column_tiles_) stage_inputs(first, end);
      // These arrive during the multiplies. Loaded any sooner, they would be spilled, which costs a trip to L2.
      factors = finishes ? __ldg(product_.matrix.pairs + row_tile * kTilePairs + pair) : float4{};
      earlier = finishes && product_.epilogue == Epilogue::kAccumulate ? *residual() : float2{};
      Worker::sync();
      if (first == 0 && first_row == blockIdx.x) worker_.note(Moment::kInputArrived);
      for (int band = first; band < end; band += kBandTiles)
        multiply_band(first_row, end_row, band, min(end, band + kBandTiles), first);
      Worker::sync();
      first = end;
    } while (first < column_tiles_);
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
  int sweep_rows_ = 0;
};

}  // namespace quern::cuda
