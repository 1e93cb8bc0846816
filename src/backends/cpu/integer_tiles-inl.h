// The layout of quantized formats in memory.
#if defined(QUERN_CPU_INTEGER_TILES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef QUERN_CPU_INTEGER_TILES_INL_H
#undef QUERN_CPU_INTEGER_TILES_INL_H
#else
#define QUERN_CPU_INTEGER_TILES_INL_H
#endif

#include <algorithm>

#include "backends/cpu/codebook_runs-inl.h"
#include "backends/cpu/factors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace quern::cpu::HWY_NAMESPACE {

template <class Block>
auto run_of() {
  using Cell = typename InputChoice<Block>::Inputs::Cell;
  constexpr int kShift = InputChoice<Block>::kLevelShift;
  constexpr int kWeights = std::min(Block::kBlockWeights, 32);
  if constexpr (Block::kClass == CodeClass::kInteger) {
    return IntegerRun<Cell, Block::kCodeBits, kWeights, kShift>();
  } else if constexpr (Block::kClass == CodeClass::kTernary) {
    return TernaryRun<Block::kBlockWeights>();
  } else {
    constexpr int kBits = Block::kCodeBits;
    constexpr ByteTable kLevels = byte_table([](int code) { return Block::level(code % (1 << kBits)) - kShift; });
    if constexpr (Block::kClass == CodeClass::kTable) {
      return TableRun<Cell, kWeights, kLevels>();
    } else {
      static_assert(sizeof(Cell) == 1 && Block::kBlockWeights == kChunkColumns);
      return CodebookRun<Block::kBlockWeights, typename Block::Codebook, FlagsOf<Block>, kBits, kLevels>();
    }
  }
}

template <class Run>
constexpr bool kUnpacksBySteps = requires {
  &Run::step;
};

template <class Run>
constexpr bool kOpensFirst = requires {
  &Run::open;
};

// Some runs hand a vector on from one step to the next.
template <class Run>
HWY_INLINE Words next_step(const std::byte* run, int index, Words& kept) {
  if constexpr (requires { Run::step(run, index, kept); }) {
    return Run::step(run, index, kept);
  } else {
    return Run::step(run, index);
  }
}

template <class Run>
HWY_INLINE void prefetch_run(const std::byte* run) {
  if constexpr (!requires { Run::kIsInCache; }) prefetch<Run::kBytes>(run + kPrefetchBytes);
}

template <class Inputs>
constexpr int kChunkSteps = kChunkColumns / Inputs::kStepValues;

template <class Run, int kSteps>
HWY_NOINLINE void unpack_runs(Strided<const std::byte> codes, int tiles, int runs, Words (*unpacked)[kSteps]) {
  constexpr int kRunSteps = kSteps * Run::kWeights / kChunkColumns;
  HWY_UNROLL(1)
  for (int tile = 0; tile < tiles; ++tile) {
    const std::byte* packed = codes.row(tile);
    Words* HWY_RESTRICT steps = unpacked[tile];
    HWY_UNROLL(1)
    for (int run = 0; run < runs; ++run, packed += Run::kBytes, steps += kRunSteps) {
      prefetch_run<Run>(packed);
      if constexpr (kUnpacksBySteps<Run>) {
        // Several at a time, or a store would come between steps that share their loads.
        constexpr int kTogether = std::min(kRunSteps, 8);
        HWY_UNROLL(4)
        for (int first = 0; first < kRunSteps; first += kTogether) {
          Words together[kTogether], kept = hn::Zero(kWords);
          HWY_UNROLL(8)
          for (int i = 0; i < kTogether; ++i) together[i] = next_step<Run>(packed, first + i, kept);
          HWY_UNROLL(8)
          for (int i = 0; i < kTogether; ++i) steps[first + i] = together[i];
        }
      } else {
        Run::unpack(packed, steps);
      }
    }
  }
}

// Calls use(type of run, codes, runs) with a chunk's codes in a form that unpack_runs() reads.
template <class Run, class Use>
HWY_INLINE void open_runs(Strided<const std::byte> codes, int tiles, int runs, const Use& use) {
  if constexpr (kOpensFirst<Run>) {
    using Opened = typename Run::Opened;
    Opened opened[kPanelTiles][kChunkColumns / Opened::kWeights];
    for (int tile = 0; tile < tiles; ++tile) Run::open(codes.row(tile), opened[tile]);
    use(std::type_identity<Opened>(), {reinterpret_cast<const std::byte*>(opened), sizeof opened[0]},
        kChunkColumns / Opened::kWeights);
  } else {
    use(std::type_identity<Run>(), codes, runs);
  }
}

// A chunk of a tile holds each block's factors, then each run's codes. What takes long to compile is in the parts,
// which formats share.
template <class Block>
struct TileChunk {
  using Inputs = typename InputChoice<Block>::Inputs;
  using Run = decltype(run_of<Block>());
  using Factors = FactorsOf<Block, Inputs>;
  static constexpr ptrdiff_t kBlockBytes = Factors::kBytes + Block::kBlockWeights / Run::kWeights * Run::kBytes;

  static_assert(kChunkColumns % Block::kBlockWeights == 0 && Block::kCodeBits <= 8);

  HWY_INLINE TileChunk(int64_t column, int64_t row_columns)
      : columns(Block::kBlockWeights == kChunkColumns ? kChunkColumns : chunk_columns(column, row_columns)),
        blocks(columns / Block::kBlockWeights),
        runs(columns / Run::kWeights),
        factors_start(column / Block::kBlockWeights * kBlockBytes),
        codes_start(factors_start + blocks * Factors::kBytes) {}

  int columns, blocks, runs;
  ptrdiff_t factors_start, codes_start;  // from the start of the tile
};

inline HWY_NOINLINE void read_chunk(const SourceMatrix& matrix, BlockReader read, int64_t first_row,
                                    int64_t first_block, int blocks, TileSource& source) {
  const auto rows = source_rows(matrix, first_row);
  for (int lane = 0; lane < kLanes; ++lane) {
    const std::byte* piece = rows[lane] + first_block * matrix.block_stride;
    prefetch_next_tile(matrix, piece, blocks * matrix.block_stride);
    read(piece, matrix.block_stride, blocks, source[lane]);
  }
}

template <class Block>
void pack_integer_tile(const SourceMatrix& matrix, int64_t first_row, std::byte* tile) {
  using Chunk = TileChunk<Block>;
  const BlockReader read = reader_of(matrix.format);
  TileSource source{};
  for (int64_t column = 0; column < matrix.columns; column += kChunkColumns) {
    const Chunk chunk(column, matrix.columns);
    read_chunk(matrix, read, first_row, column / Block::kBlockWeights, chunk.blocks, source);
    Chunk::Factors::pack(source, chunk.blocks, tile + chunk.factors_start);
    HWY_UNROLL(1)
    for (int run = 0; run < chunk.runs; ++run) {
      Chunk::Run::pack(source, run * Chunk::Run::kWeights, tile + chunk.codes_start + run * Chunk::Run::kBytes);
    }
  }
}

template <class Inputs>
HWY_NOINLINE void read_lane(const GroupFactors* factors, const Words* steps, int lane, int bias,
                            std::span<float> weights) {
  for (size_t start = 0; start < weights.size(); start += Inputs::kGroup, factors += kPanelTiles) {
    const float scale = hn::ExtractLane(factors->scale, lane);
    const float offset = Inputs::kHasOffset ? hn::ExtractLane(factors->offset, lane) : 0;
    typename Inputs::Code levels[Inputs::kGroup];
    for (int i = 0; i < Inputs::kGroup; i += Inputs::kStepValues) {
      std::memcpy(levels + i, reinterpret_cast<const uint32_t*>(steps++) + lane, sizeof(uint32_t));
    }
    for (int i = 0; i < Inputs::kGroup; ++i) weights[start + i] = scale * static_cast<float>(levels[i] - bias) + offset;
  }
}

template <class Block>
void read_integer_row(const std::byte* tile, int row, std::span<float> weights) {
  using Chunk = TileChunk<Block>;
  using Inputs = typename Chunk::Inputs;
  GroupFactors factors[Inputs::kGroups * kPanelTiles];
  Words steps[kChunkSteps<Inputs>];
  for (int64_t column = 0; column < std::ssize(weights); column += kChunkColumns) {
    const Chunk chunk(column, std::ssize(weights));
    Chunk::Factors::unpack({tile + chunk.factors_start, 0}, 1, chunk.blocks, factors);
    open_runs<typename Chunk::Run>({tile + chunk.codes_start, 0}, 1, chunk.runs,
                                   [&]<class Run>(std::type_identity<Run>, Strided<const std::byte> codes, int runs)
                                       HWY_ATTR { unpack_runs<Run>(codes, 1, runs, &steps); });
    read_lane<Inputs>(factors, steps, row, InputChoice<Block>::kBias, weights.subspan(column, chunk.columns));
  }
}

}  // namespace quern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
