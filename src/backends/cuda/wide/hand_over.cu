// A warp has 256 values of one token.
#include "backends/cuda/wide/hand_over.h"

#include "backends/cuda/experts/choose.cuh"
#include "backends/cuda/overlap.cuh"
#include "backends/cuda/products/wide_product.cuh"
#include "backends/cuda/relay.cuh"

namespace quern::cuda {
namespace {

constexpr int kWarps = 4;

// Two pairs of rows, as they wait in memory.
template <int kSplits>
struct Unfinished {
  TwoPairs sums;
  float4 factors[2];

  Unfinished() = default;
  __device__ Unfinished(const HandOver& step, int slot, int matrix, int pair)
      : sums(total_of<kSplits>(step.sums, slot, pair)),
        factors{__ldg(step.finished.matrix.pair(pair, matrix)), __ldg(step.finished.matrix.pair(pair + 1, matrix))} {}

  [[nodiscard]] __device__ TwoPairs finished(float input_factor) const {
    return {finish_pair(sums.first, input_factor, factors[0]), finish_pair(sums.second, input_factor, factors[1])};
  }
};

// The first pair of rows behind four outputs, which inverts output_of(). Gates need two more, a tile further on.
__device__ int first_pair_of(Epilogue epilogue, int column) {
  const int run = column / kSlabColumns * 16 + column % 32 / 2, place = column % kSlabColumns / 32 * 2;
  return epilogue == Epilogue::kGate       ? run * kTilePairs + place
         : epilogue == Epilogue::kActivate ? run / 2 * kTilePairs + place
                                           : column / 2;
}

// A trip to memory is most of a step's time, so all loads come before any use.
template <bool kGates, int kSplits>
__device__ void finish_sums(const HandOver& step, int slot, const int (&columns)[2], TileInputs& values) {
  const Product& product = step.finished;
  const int matrix = product.is_routed() ? step.routed.sorted.experts[slot / step.routed.sorted.block_tokens] : 0;
  Unfinished<kSplits> pairs[2][2];
#pragma unroll
  for (int i = 0; i < (kGates ? 4 : 2); ++i)
    pairs[i % 2][i / 2] = {step, slot, matrix, first_pair_of(product.epilogue, columns[i % 2]) + i / 2 * kTilePairs};
  const float input_factor = deferred_norm_factor(product, step.squares + slot * product.matrix.column_tiles);
  const auto activated = [&](float x) { return activate(product.activation, x); };
  const auto gated = [&](float2 pair) { return __fmul_rn(activated(pair.x), pair.y); };
#pragma unroll
  for (int slab = 0; slab < 2; ++slab) {
    const auto [first, second] = pairs[slab][0].finished(input_factor);
    if constexpr (kGates) {
      const auto [third, fourth] = pairs[slab][1].finished(input_factor);
      values[slab] = {gated(first), gated(second), gated(third), gated(fourth)};
    } else if (product.epilogue == Epilogue::kActivate) {
      values[slab] = {activated(first.x), activated(second.x), activated(first.y), activated(second.y)};
    } else {
      values[slab] = {first.x, first.y, second.x, second.y};
    }
  }
}

__device__ float4 add_up_experts(const HandOver& step, int token, int column) {
  const auto& [routing, ids, weights, sorted] = step.routed;
  TwoPairs total{};
#pragma unroll 4
  for (int choice = token * routing.used; choice < (token + 1) * routing.used; ++choice) {
    const auto [first, second] = Unfinished<1>(step, sorted.slots[choice], ids[choice], column / 2).finished(1);
    total = {add_expert(total.first, first, weights[choice]), add_expert(total.second, second, weights[choice])};
  }
  return {total.first.x, total.first.y, total.second.x, total.second.y};
}

// Values past the product's outputs are anything.
template <int kSplits>
__device__ void finish(const HandOver& step, int token, int tile, TileInputs& values) {
  const Product& product = step.finished;
  const bool accumulates = product.epilogue == Epilogue::kAccumulate;
  const int columns[2] = {min(input_column(tile, 0), product.outputs() - 4),
                          min(input_column(tile, 1), product.outputs() - 4)};
  const auto kept = [&](int slab) {
    return reinterpret_cast<float4*>(step.rows + static_cast<size_t>(token) * step.stride + columns[slab]);
  };
  const auto earlier_of = [&](int slab) {
    return accumulates && columns[slab] == input_column(tile, slab) ? *kept(slab) : float4{};
  };
  const float4 earlier[2] = {earlier_of(0), earlier_of(1)};
  if (product.is_routed() && accumulates) {
    values[0] = add_up_experts(step, token, columns[0]), values[1] = add_up_experts(step, token, columns[1]);
  } else if (product.epilogue == Epilogue::kGate) {
    finish_sums<true, kSplits>(step, token, columns, values);
  } else {
    finish_sums<false, kSplits>(step, token, columns, values);
  }
#pragma unroll
  for (int slab = 0; slab < 2; ++slab) {
    const float4 v = values[slab], e = earlier[slab];
    values[slab] = {__fadd_rn(v.x, e.x), __fadd_rn(v.y, e.y), __fadd_rn(v.z, e.z), __fadd_rn(v.w, e.w)};
    if ((accumulates || !step.prepares) && columns[slab] == input_column(tile, slab)) *kept(slab) = values[slab];
  }
}

__device__ void prepare(const HandOver& step, int token, int tile, const TileInputs& gains, TileInputs& values) {
  const Product& product = step.next;
  const Relay relay{step.rows, step.stride, 0, step.is_first ? 0 : Relay::kTagMask};
  const bool enters_experts = product.is_routed() && product.epilogue != Epilogue::kAccumulate;
  const int source = enters_experts ? step.routed.sorted.members[token] / product.routing.used : token;
  const auto load = [&](int column) {
    return relay.untagged(*reinterpret_cast<const float4*>(relay.at(source, column)));
  };
  const RowStatistics row = product.has_norm(NormKind::kLayer)
                                ? measure_row(product.norm, product.columns, WholeWarp{}, load)
                                : RowStatistics{};
#pragma unroll
  for (int slab = 0; slab < 2; ++slab) {
    const int column = input_column(tile, slab);
    if (!product.takes_tiles_alone()) {
      values[slab] = finished_inputs(product, row, column, load);
    } else {
      values[slab] = column >= product.columns ? float4{} : step.finishes ? relay.untagged(values[slab]) : load(column);
    }
  }
  if (product.has_norm(NormKind::kRms)) {
    const float squares = apply_gain(values, gains[0], gains[1]);
    if (lane_index() == 0) step.squares[token * product.matrix.column_tiles + tile] = squares;
  }
  store_inputs(step.inputs, token, tile, ScaledInputs(values));
}

// The weights have pushed these out of L2 since the last step.
__device__ void prefetch_factors(const HandOver& step, int tile) {
  const Product& finished = step.finished;
  const int pairs = finished.epilogue == Epilogue::kGate ? kTileColumns : kTileColumns / 2;  // for a tile of outputs
  if (const int pair = tile * pairs + lane_index() * kTilePairs;
      step.finishes && !finished.is_routed() && lane_index() * kTilePairs < pairs && pair < step.sums.pairs()) {
    prefetch_line(finished.matrix.pair(pair));
  }
}

// A block fits beside one of a product with few tokens.
template <int kSplits>
__global__ void __maxnreg__(kSplits == 1 ? 96 : 112) hand_over_tiles(const __grid_constant__ HandOver step) {
  const int tile = blockIdx.x, token = blockIdx.y * kWarps + warp_index();
  prefetch_factors(step, tile);
  const float* gain = step.prepares ? step.next.norm.gain : nullptr;
  const TileInputs gains = {load_four(gain, input_column(tile, 0), 1), load_four(gain, input_column(tile, 1), 1)};
  await_previous_kernel();
  const bool takes_slots = step.prepares ? step.next.is_routed()
                                         : step.finished.is_routed() && step.finished.epilogue != Epilogue::kAccumulate;
  if (token >= step.tokens || (takes_slots && step.routed.sorted.members[token] < 0)) return;
  TileInputs values = {};
  if (step.finishes) finish<kSplits>(step, token, tile, values);
  if (step.prepares) prepare(step, token, tile, gains, values);
}

}  // namespace

void prepare_hand_over() {
  // A multiprocessor divides its memory anew only when it is idle, so a product could start beside no other choice.
  for (auto* kernel : {hand_over_tiles<1>, hand_over_tiles<kMaxSplits>}) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared),
          "reserving shared memory");
  }
}

void hand_over(const Launch& launch, const HandOver& step) {
  const int tiles = step.prepares ? step.next.matrix.column_tiles : divide_up(step.finished.outputs(), kTileColumns);
  // The largest products have one split, and the most to gain from many blocks on a multiprocessor.
  const auto launch_kernel = step.finishes && step.sums.splits > 1
                                 ? launch_overlapped<hand_over_tiles<kMaxSplits>, HandOver>
                                 : launch_overlapped<hand_over_tiles<1>, HandOver>;
  launch_kernel(launch, dim3(tiles, divide_up(step.tokens, kWarps)), kWarps * kWarpSize, 0, step);
}

}  // namespace quern::cuda
