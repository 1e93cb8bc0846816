// Products of a panel of an integer format with one token or with many.
#if defined(QUERN_CPU_INTEGER_PRODUCTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef QUERN_CPU_INTEGER_PRODUCTS_INL_H
#undef QUERN_CPU_INTEGER_PRODUCTS_INL_H
#else
#define QUERN_CPU_INTEGER_PRODUCTS_INL_H
#endif

#include <algorithm>

#include "backends/cpu/integer_tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace quern::cpu::HWY_NAMESPACE {

// One token is bound by memory, so the codes go straight from the stream of tiles to the products.
template <class Block>
HWY_NOINLINE void multiply_one_token(const PanelProduct& product) {
  using Inputs = typename Tile<Block>::Inputs;
  const auto* chunks = reinterpret_cast<const Inputs*>(product.inputs);
  const std::byte* bytes = product.panel;
  float* sums = product.sums;
  const size_t columns = product.columns;
  for (size_t column = 0; column < columns; column += Block::kBlockWeights) {
    const Inputs& inputs = chunks[column / kChunkColumns];
    const int first = column % kChunkColumns / Block::kBlockWeights * Tile<Block>::kGroups;
    HWY_UNROLL(1)
    for (int row = 0; row < kPanelRows; row += kLanes, bytes += Tile<Block>::kBytes) {
      prefetch<Tile<Block>::kBytes>(bytes + kPrefetchBytes);
      const Tile<Block> tile(bytes);
      Floats total = load_floats(sums + row);
      HWY_UNROLL(16)
      for (int group = 0; group < Tile<Block>::kGroups; ++group) {
        Ints sum = inputs.start(first + group);
        HWY_UNROLL(16)
        for (int i = 0; i < Inputs::kGroupSteps; ++i) {
          const int step = group * Inputs::kGroupSteps + i;
          sum = Inputs::add_step(sum, tile.codes(step), inputs.broadcast(first * Inputs::kGroupSteps + step));
        }
        total = inputs.add_group(total, first + group, sum, tile.scale(group), tile.offset(group));
      }
      hn::StoreU(total, kFloats, sums + row);
    }
  }
}

// The tiles and tokens whose sums fit the registers together.
constexpr int kRegisterTiles = kManyRegisters ? 4 : 2;
constexpr int kRegisterTokens = 3;

template <int kTokens, class Inputs>
HWY_INLINE void multiply_in_registers(const UnpackedGroup<Inputs>* weights, int groups, const Inputs* inputs,
                                      float* sums) {
  constexpr int kCount = kTokens * kRegisterTiles;
  const auto sums_of = [sums](int i) { return sums + i / kRegisterTiles * kPanelRows + i % kRegisterTiles * kLanes; };
  Floats totals[kCount];
  HWY_UNROLL(16)
  for (int i = 0; i < kCount; ++i) totals[i] = load_floats(sums_of(i));
  for (int group = 0; group < groups; ++group, weights += kPanelTiles) {
    Ints group_sums[kCount];
    HWY_UNROLL(16)
    for (int i = 0; i < kCount; ++i) group_sums[i] = inputs[i / kRegisterTiles].start(group);
    HWY_UNROLL(16)
    for (int step = 0; step < Inputs::kGroupSteps; ++step) {
      HWY_UNROLL(16)
      for (int i = 0; i < kCount; ++i) {
        const Ints lane = inputs[i / kRegisterTiles].broadcast(group * Inputs::kGroupSteps + step);
        group_sums[i] = Inputs::add_step(group_sums[i], weights[i % kRegisterTiles].codes[step], lane);
      }
    }
    HWY_UNROLL(16)
    for (int i = 0; i < kCount; ++i) {
      const UnpackedGroup<Inputs>& tile = weights[i % kRegisterTiles];
      const Floats offset = Inputs::kHasOffset ? tile.offset : hn::Zero(kFloats);
      totals[i] = inputs[i / kRegisterTiles].add_group(totals[i], group, group_sums[i], tile.scale, offset);
    }
  }
  HWY_UNROLL(16)
  for (int i = 0; i < kCount; ++i) hn::StoreU(totals[i], kFloats, sums_of(i));
}

template <int kTokens, class Inputs>
HWY_NOINLINE void multiply_unpacked(const UnpackedGroup<Inputs>* weights, int groups, const Inputs* inputs, int tokens,
                                    float* sums) {
  for (; tokens >= kTokens; tokens -= kTokens, inputs += kTokens, sums += kTokens * kPanelRows) {
    HWY_UNROLL(1)
    for (int tile = 0; tile < kPanelTiles; tile += kRegisterTiles) {
      multiply_in_registers<kTokens>(weights + tile, groups, inputs, sums + tile * kLanes);
    }
  }
  if constexpr (kTokens > 1) {
    if (tokens > 0) multiply_unpacked<kTokens - 1>(weights, groups, inputs, tokens, sums);
  }
}

// Many tokens are bound by arithmetic, so each chunk is unpacked once, into the first-level cache.
template <class Block>
void multiply_many_tokens(const PanelProduct& product) {
  using Inputs = typename Tile<Block>::Inputs;
  static_assert(sizeof(UnpackedGroup<Inputs>) * Inputs::kGroups * kPanelTiles <= kUnpackedBytes);
  auto* unpacked = reinterpret_cast<UnpackedGroup<Inputs>*>(product.unpacked);
  const auto* inputs = reinterpret_cast<const Inputs*>(product.inputs);
  const std::byte* bytes = product.panel;
  for (int column = 0; column < product.columns; column += kChunkColumns, inputs += product.tokens) {
    const int groups = std::min(product.columns - column, kChunkColumns) / Inputs::kGroup;
    for (int group = 0; group < groups; group += Tile<Block>::kGroups) {
      for (int tile = 0; tile < kPanelTiles; ++tile, bytes += Tile<Block>::kBytes) {
        prefetch<Tile<Block>::kBytes>(bytes + kPrefetchBytes);
        unpack_tile(Tile<Block>(bytes), unpacked + group * kPanelTiles + tile);
      }
    }
    multiply_unpacked<kRegisterTokens>(unpacked, groups, inputs, product.tokens, product.sums);
  }
}

template <class Block>
void multiply_integers(const PanelProduct& product) {
  start_from_bias(product);
  if (product.tokens == 1) {
    multiply_one_token<Block>(product);
  } else {
    multiply_many_tokens<Block>(product);
  }
}

template <class Block>
FormatKernels integer_kernels() {
  using Inputs = typename Tile<Block>::Inputs;
  return {.coding = {sizeof(Inputs), encode_integers<Inputs, Block::kCodeBias>},
          .block_bytes = kPanelTiles * Tile<Block>::kBytes,
          .pack = pack_integers<Block>,
          .read_row = read_integer_row<Block>,
          .multiply = multiply_integers<Block>};
}

}  // namespace quern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
