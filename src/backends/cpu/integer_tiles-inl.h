// The layout of integer formats in memory.
#if defined(QUERN_CPU_INTEGER_TILES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef QUERN_CPU_INTEGER_TILES_INL_H
#undef QUERN_CPU_INTEGER_TILES_INL_H
#else
#define QUERN_CPU_INTEGER_TILES_INL_H
#endif

#include <algorithm>
#include <cstring>

#include "backends/cpu/bit_fields-inl.h"
#include "backends/cpu/integer_inputs-inl.h"
#include "backends/cpu/read_codes.h"

HWY_BEFORE_NAMESPACE();
namespace quern::cpu::HWY_NAMESPACE {

// Codes are packed in runs of this many from each row.
constexpr int kRunWeights = 32;
constexpr int kChunkRuns = kChunkColumns / kRunWeights;

template <class Inputs>
constexpr int kRunSteps = kRunWeights / Inputs::kStepValues;

template <class Inputs, int kBits>
using CodeRun = BitFields<typename Inputs::Cell, kBits, kRunSteps<Inputs>>;

// A run of a table format, which unpacks as levels. Those are too large for 8-bit products, so its cells have 16 bits.
template <class Inputs, uint32_t... kLevelWords>
struct TableRun : CodeRun<Inputs, 4> {
  static_assert(sizeof(typename Inputs::Cell) == 2);

  static HWY_INLINE Words unpack(const std::byte* packed, int step) {
    const Words levels =
        hn::TableLookupBytes(hn::Dup128VecFromValues(kWords, kLevelWords...), CodeRun<Inputs, 4>::unpack(packed, step));
    return hn::And(levels, hn::Set(kWords, 0x00ff00ff));
  }
};

template <class Inputs, class Block>
auto run_of() {
  if constexpr (Block::kClass == CodeClass::kTable) {
    return TableRun<Inputs, level_word<Block>(0), level_word<Block>(1), level_word<Block>(2), level_word<Block>(3)>{};
  } else {
    return CodeRun<Inputs, Block::kCodeBits>{};
  }
}

// A chunk of a tile holds each block's factors, then each run's codes. A row's last chunk may be short.
// A block's factors are the fields of its groups, then its own scale and offset as halves.
template <class Block>
class TileChunk {
 public:
  using Inputs = typename InputChoice<Block>::Inputs;
  using Run = decltype(run_of<Inputs, Block>());

 private:
  static constexpr int kGroups = Block::kBlockWeights / Block::kGroupWeights;
  static constexpr int kKinds = Block::kHasOffset ? 2 : 1;  // of factor: scales, and perhaps offsets
  static constexpr bool kTwoLevels = Block::kGroupScaleBits > 0;
  using Fields = BitFields<uint32_t, kTwoLevels ? Block::kGroupScaleBits : 1, kTwoLevels ? kKinds * kGroups : 0>;
  static constexpr ptrdiff_t kFactorBytes = Fields::kBytes + kKinds * kLanes * sizeof(Half);

  static_assert(Block::kBlockWeights % kRunWeights == 0 && kChunkColumns % Block::kBlockWeights == 0);
  static_assert(Block::kGroupWeights % Inputs::kGroup == 0 && Block::kCodeBits <= 8 && Block::kGroupScaleBits <= 8);

 public:
  static constexpr ptrdiff_t kBlockBytes = kFactorBytes + Block::kBlockWeights / kRunWeights * Run::kBytes;

  // The chunk that starts at `column` of a tile of `columns`.
  HWY_INLINE TileChunk(size_t column, size_t columns)
      : first_block_(column / Block::kBlockWeights),
        blocks_(Block::kBlockWeights == kChunkColumns
                    ? 1
                    : std::min<size_t>(columns - column, kChunkColumns) / Block::kBlockWeights) {}

  [[nodiscard]] HWY_INLINE int runs() const { return blocks_ * (Block::kBlockWeights / kRunWeights); }
  // From the start of the tile.
  [[nodiscard]] HWY_INLINE ptrdiff_t codes_start() const { return factors_start(blocks_); }

  void pack(const std::array<const std::byte*, kLanes>& rows, std::byte* tile) const {
    HWY_ALIGN uint32_t steps[kChunkRuns * kRunSteps<Inputs>][kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      uint8_t codes[kChunkColumns] = {};
      const Block* blocks = reinterpret_cast<const Block*>(rows[lane]) + first_block_;
      for (int block = 0; block < blocks_; ++block) read_codes(blocks + block, codes + block * Block::kBlockWeights);
      typename Inputs::Cell cells[kChunkColumns];
      std::copy_n(codes, kChunkColumns, cells);
      for (int step = 0; step < runs() * kRunSteps<Inputs>; ++step) {
        std::memcpy(&steps[step][lane], cells + step * Inputs::kStepValues, sizeof(uint32_t));
      }
    }
    for (int run = 0; run < runs(); ++run) {
      Run::pack(steps[run * kRunSteps<Inputs>], tile + codes_start() + run * Run::kBytes);
    }
    for (int block = 0; block < blocks_; ++block) pack_factors(rows, first_block_ + block, tile + factors_start(block));
  }

  // Fills factors[g * kPanelTiles] for each group g of the inputs.
  HWY_INLINE void unpack_factors(const std::byte* tile, GroupFactors* HWY_RESTRICT factors) const {
    for (int block = 0; block < blocks_; ++block) {
      const std::byte* fields = tile + factors_start(block);
      prefetch<kFactorBytes>(fields + kPrefetchBytes);
      const auto* halves = reinterpret_cast<const Half*>(fields + Fields::kBytes);
      const Floats scale = load_floats(halves);
      const Floats offset = Block::kHasOffset ? load_floats(halves + kLanes) : hn::Zero(kFloats);
      HWY_UNROLL(16)
      for (int start = 0; start < Block::kBlockWeights; start += Inputs::kGroup, factors += kPanelTiles) {
        const int group = start / Block::kGroupWeights;
        factors->scale = factor<0, Block::kGroupScaleBias>(scale, fields, group);
        // Exact, as a scale has at most 19 significant bits and the anchor 2.
        if constexpr (Inputs::kAnchored) factors->scaled_anchor = hn::Mul(factors->scale, hn::Set(kFloats, kAnchor));
        if constexpr (Block::kHasOffset) factors->offset = factor<1, 0>(offset, fields, group);
      }
    }
  }

  // Gives each code's level a cell of its own.
  HWY_INLINE void unpack_codes(const std::byte* tile, Words* HWY_RESTRICT steps) const {
    for (int run = 0; run < runs(); ++run) {
      const std::byte* packed = tile + codes_start() + run * Run::kBytes;
      prefetch<Run::kBytes>(packed + kPrefetchBytes);
      HWY_UNROLL(16)
      for (int step = 0; step < kRunSteps<Inputs>; ++step) *steps++ = Run::unpack(packed, step);
    }
  }

 private:
  [[nodiscard]] HWY_INLINE ptrdiff_t factors_start(int block) const {
    return first_block_ * kBlockBytes + block * kFactorBytes;
  }

  static void pack_factors(const std::array<const std::byte*, kLanes>& rows, ptrdiff_t index, std::byte* packed) {
    HWY_ALIGN uint32_t fields[kKinds * kGroups][kLanes];
    Half halves[2][kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      const Block& block = reinterpret_cast<const Block*>(rows[lane])[index];
      HWY_UNROLL(16)
      for (int group = 0; group < kGroups; ++group) {
        fields[group * kKinds][lane] = block.group_scale(group) + Block::kGroupScaleBias;
        if constexpr (Block::kHasOffset) fields[group * kKinds + 1][lane] = block.group_offset(group);
      }
      halves[0][lane] = block.scale();
      halves[1][lane] = block.offset();
    }
    Fields::pack(fields[0], packed);
    std::memcpy(packed + Fields::kBytes, halves, kFactorBytes - Fields::kBytes);
  }

  // A half times a field is exact in float, so this is the format's own value.
  template <int kKind, int kBias>
  static HWY_INLINE Floats factor(Floats shared, const std::byte* fields, int group) {
    if constexpr (!kTwoLevels) return shared;
    const Floats own = hn::ConvertTo(kFloats, hn::BitCast(kInts, Fields::unpack(fields, group * kKinds + kKind)));
    if constexpr (kBias == 0) return hn::Mul(shared, own);
    return hn::MulSub(shared, own, hn::Mul(shared, hn::Set(kFloats, kBias)));
  }

  ptrdiff_t first_block_;
  int blocks_;
};

template <class Block>
void pack_integer_tile(const Matrix& matrix, int64_t first_row, std::byte* tile) {
  const auto rows = source_rows(matrix, first_row);
  for (int64_t column = 0; column < matrix.columns; column += kChunkColumns) {
    TileChunk<Block>(column, matrix.columns).pack(rows, tile);
  }
}

template <class Block>
void read_integer_row(const std::byte* tile, int row, std::span<float> weights) {
  using Inputs = typename TileChunk<Block>::Inputs;
  GroupFactors factors[Inputs::kGroups * kPanelTiles];
  Words steps[kChunkRuns * kRunSteps<Inputs>];
  for (size_t column = 0; column < weights.size(); column += kChunkColumns) {
    const TileChunk<Block> chunk(column, weights.size());
    chunk.unpack_factors(tile, factors);
    chunk.unpack_codes(tile, steps);
    float* weight = &weights[column];
    for (int step = 0; step < chunk.runs() * kRunSteps<Inputs>; ++step) {
      const GroupFactors& group = factors[step / Inputs::kGroupSteps * kPanelTiles];
      const float scale = hn::ExtractLane(group.scale, row);
      const float offset = Block::kHasOffset ? hn::ExtractLane(group.offset, row) : 0;
      using Cells = std::array<typename Inputs::Cell, Inputs::kStepValues>;
      for (const int code : std::bit_cast<Cells>(hn::ExtractLane(steps[step], row))) {
        *weight++ = scale * static_cast<float>(code - Block::kCodeBias) + offset;
      }
    }
  }
}

}  // namespace quern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
