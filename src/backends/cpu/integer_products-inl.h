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

// One chunk of a panel times its inputs. Formats with the same inputs and kind of run share these kernels.
template <class Inputs>
struct ChunkProduct {
  Strided<const std::byte> codes;  // a row of runs for each tile
  const GroupFactors* factors;     // [group][tile]
  int runs;
  const Inputs* inputs;
  int tokens;
  float* sums;
};

// A group of steps that are already in the first-level cache.
template <class Inputs>
struct UnpackedRun {
  static constexpr int kWeights = Inputs::kGroup;
  static constexpr ptrdiff_t kBytes = Inputs::kGroupSteps * kVectorBytes;
  static constexpr bool kIsInCache = true;

  static HWY_INLINE Words step(const std::byte* steps, int index) { return load_words(steps + index * kVectorBytes); }
};

template <class Run, int kTokens, int kTiles, class Inputs>
HWY_INLINE void multiply_in_registers(const ChunkProduct<Inputs>& product, int first_token, int first_tile) {
  constexpr int kCount = kTokens * kTiles;
  constexpr int kRunGroups = Run::kWeights / Inputs::kGroup;
  const Inputs* inputs = product.inputs + first_token;
  const Strided<float> sums{product.sums + first_token * kPanelRows + first_tile * kLanes, kPanelRows};
  Strided<const std::byte> codes = product.codes.from(first_tile, 0);
  const GroupFactors* factors = product.factors + first_tile;

  Floats totals[kCount];
  HWY_UNROLL(16)
  for (int i = 0; i < kCount; ++i) totals[i] = load_floats(sums.row(i / kTiles) + i % kTiles * kLanes);
  HWY_UNROLL(1)
  for (ptrdiff_t run = 0; run < product.runs; ++run, codes.data += Run::kBytes) {
    HWY_UNROLL(4)
    for (int tile = 0; tile < kTiles; ++tile) prefetch_run<Run>(codes.row(tile));
    HWY_UNROLL(2)
    for (int part = 0; part < kRunGroups; ++part, factors += kPanelTiles) {
      const ptrdiff_t group = run * kRunGroups + part;
      Words kept[kTiles]{};
      Ints group_sums[kCount];
      HWY_UNROLL(16)
      for (int i = 0; i < kCount; ++i) group_sums[i] = inputs[i / kTiles].start(group);
      HWY_UNROLL(16)
      for (int step = 0; step < Inputs::kGroupSteps; ++step) {
        Words weights[kTiles];
        HWY_UNROLL(4)
        for (int tile = 0; tile < kTiles; ++tile) {
          weights[tile] = in_register(next_step<Run>(codes.row(tile), part * Inputs::kGroupSteps + step, kept[tile]));
        }
        HWY_UNROLL(16)
        for (int i = 0; i < kCount; ++i) {
          const Ints lane = inputs[i / kTiles].broadcast(group, step);
          group_sums[i] = in_register(Inputs::add_step(group_sums[i], weights[i % kTiles], lane));
        }
      }
      HWY_UNROLL(16)
      for (int i = 0; i < kCount; ++i) {
        totals[i] = inputs[i / kTiles].add_group(totals[i], group, group_sums[i], factors[i % kTiles]);
      }
    }
  }
  HWY_UNROLL(16)
  for (int i = 0; i < kCount; ++i) hn::StoreU(totals[i], kFloats, sums.row(i / kTiles) + i % kTiles * kLanes);
}

template <class Run, int kTokens = 3, class Inputs>
HWY_NOINLINE void multiply_chunk(const ChunkProduct<Inputs>& product, int token = 0) {
  constexpr int kTiles =
      kManyRegisters || (kTokens == 1 && !requires { requires Run::kNeedsManyRegisters; }) ? kPanelTiles : 2;
  for (; token + kTokens <= product.tokens; token += kTokens) {
    HWY_UNROLL(1)
    for (int tile = 0; tile < kPanelTiles; tile += kTiles) {
      multiply_in_registers<Run, kTokens, kTiles>(product, token, tile);
    }
  }
  if constexpr (kTokens > 1) {
    if (token < product.tokens) multiply_chunk<Run, kTokens - 1>(product, token);
  }
}

// Up to kFewTokens unpack the codes in registers. For more, doing so once into the first-level cache costs less.
template <class Run, int kFewTokens, class Inputs>
HWY_INLINE void multiply_runs(ChunkProduct<Inputs> product) {
  // The baseline of x86 is too rarely used to repay compiling both ways.
  if constexpr (kUnpacksBySteps<Run> && HWY_TARGET != HWY_SSE2) {
    if (product.tokens == 1) return multiply_chunk<Run, 1>(product);
    if constexpr (kFewTokens > 1) {
      if (product.tokens <= kFewTokens) return multiply_chunk<Run>(product);
    }
  }
  Words unpacked[kPanelTiles][kChunkSteps<Inputs>];
  unpack_runs<Run>(product.codes, kPanelTiles, product.runs, unpacked);
  product.codes = {reinterpret_cast<const std::byte*>(unpacked), sizeof unpacked[0]};
  product.runs *= Run::kWeights / Inputs::kGroup;
  multiply_chunk<UnpackedRun<Inputs>>(product);
}

template <class Block>
void multiply_integer_panel(const PanelProduct& product) {
  using Chunk = TileChunk<Block>;
  using Inputs = typename Chunk::Inputs;
  constexpr int kFewTokens = kOpensFirst<typename Chunk::Run> ? 1 : 9;
  GroupFactors factors[Inputs::kGroups * kPanelTiles];
  const Strided<const std::byte> panel{product.panel.data, product.panel.stride};

  clear_sums(product);
  for (int64_t column = 0; column < product.columns; column += kChunkColumns) {
    const Chunk chunk(column, product.columns);
    Chunk::Factors::unpack(panel.from(0, chunk.factors_start), kPanelTiles, chunk.blocks, factors);
    const auto* inputs = reinterpret_cast<const Inputs*>(product.inputs.row(column / kChunkColumns));
    open_runs<typename Chunk::Run>(
        panel.from(0, chunk.codes_start), kPanelTiles, chunk.runs,
        [&]<class Run>(std::type_identity<Run>, Strided<const std::byte> codes, int runs) HWY_ATTR {
          multiply_runs<Run, kFewTokens, Inputs>({codes, factors, runs, inputs, product.tokens, product.sums});
        });
  }
  add_bias(product);
}

template <class Block>
FormatKernels integer_kernels() {
  using Inputs = typename TileChunk<Block>::Inputs;
  return {.coding = {sizeof(Inputs), encode_integers<Inputs, InputChoice<Block>::kBias>},
          .block_bytes = TileChunk<Block>::kBlockBytes,
          .pack_tile = pack_integer_tile<Block>,
          .read_row = read_integer_row<Block>,
          .multiply = multiply_integer_panel<Block>};
}

}  // namespace quern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
