// The layout of integer formats in memory. A panel is [block][tile], and a tile holds a block of kLanes rows.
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

HWY_BEFORE_NAMESPACE();
namespace quern::cpu::HWY_NAMESPACE {

// A view of one tile: its codes in runs of 32, its groups' scales and offsets, then its blocks' scales and offsets.
template <class Block>
class Tile {
 public:
  using Inputs = typename InputChoice<Block>::Inputs;
  // Here a group is that of the inputs, which divides that of the weights.
  static constexpr int kGroups = Block::kBlockWeights / Inputs::kGroup;

 private:
  static constexpr int kRunWeights = 32;
  static constexpr int kRuns = Block::kBlockWeights / kRunWeights;
  static constexpr int kRunSteps = kRunWeights / Inputs::kStepValues;
  static constexpr int kWeightGroups = Block::kBlockWeights / Block::kGroupWeights;
  static constexpr int kKinds = Block::kHasOffset ? 2 : 1;  // of factor: scales, and perhaps offsets
  static constexpr bool kTwoLevels = Block::kGroupScaleBits > 0;
  static_assert(Block::kBlockWeights % kRunWeights == 0 && kChunkColumns % Block::kBlockWeights == 0);
  static_assert(Block::kGroupWeights % Inputs::kGroup == 0 && Block::kCodeBits <= 8);

  using Codes = BitFields<typename Inputs::Cell, Block::kCodeBits, kRunSteps>;
  using Factors = BitFields<uint32_t, kTwoLevels ? Block::kGroupScaleBits : 1, kTwoLevels ? kKinds * kWeightGroups : 0>;
  static constexpr ptrdiff_t kFactorsStart = kRuns * Codes::kBytes;
  static constexpr ptrdiff_t kHalvesStart = kFactorsStart + Factors::kBytes;

 public:
  static constexpr ptrdiff_t kBytes = kHalvesStart + kKinds * kLanes * sizeof(Half);

  HWY_INLINE explicit Tile(const std::byte* bytes) : bytes_(bytes) {}

  static HWY_INLINE void pack(const Block* const* blocks, std::byte* tile) {
    HWY_ALIGN uint32_t steps[kRuns * kRunSteps][kLanes];
    HWY_ALIGN uint32_t factors[kKinds * kWeightGroups][kLanes];
    Half halves[2][kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      const Block& block = *blocks[lane];
      uint32_t row_steps[kRuns * kRunSteps];
      read_codes(block, row_steps);
      for (int step = 0; step < kRuns * kRunSteps; ++step) steps[step][lane] = row_steps[step];
      HWY_UNROLL(16)
      for (int group = 0; group < kWeightGroups; ++group) {
        factors[group * kKinds][lane] = block.group_scale(group) + Block::kGroupScaleBias;
        if constexpr (Block::kHasOffset) factors[group * kKinds + 1][lane] = block.group_offset(group);
      }
      halves[0][lane] = block.scale();
      halves[1][lane] = block.offset();
    }
    for (int run = 0; run < kRuns; ++run) {
      Codes::pack(reinterpret_cast<const std::byte*>(steps[run * kRunSteps]), tile + run * Codes::kBytes);
    }
    Factors::pack(reinterpret_cast<const std::byte*>(factors), tile + kFactorsStart);
    std::memcpy(tile + kHalvesStart, halves, kBytes - kHalvesStart);
  }

  [[nodiscard]] HWY_INLINE Words codes(int step) const {
    return Codes::unpack(bytes_ + step / kRunSteps * Codes::kBytes, step % kRunSteps);
  }

  [[nodiscard]] HWY_INLINE Floats scale(int group) const { return factor(group, 0, Block::kGroupScaleBias); }

  [[nodiscard]] HWY_INLINE Floats offset(int group) const {
    if constexpr (Block::kHasOffset) return factor(group, 1, 0);
    return hn::Zero(kFloats);
  }

 private:
  // Unrolled in full, the format's accessors have constant indexes, and the compiler vectorizes them.
  static HWY_NOINLINE HWY_FLATTEN void read_codes(const Block& block, uint32_t* HWY_RESTRICT steps) {
    typename Inputs::Cell cells[Block::kBlockWeights];
    HWY_UNROLL(256)
    for (int i = 0; i < Block::kBlockWeights; ++i) cells[i] = block.code(i);
    std::memcpy(steps, cells, sizeof cells);
  }

  [[nodiscard]] HWY_INLINE Floats factor(int group, int kind, int bias) const {
    const Floats shared = load_floats(reinterpret_cast<const Half*>(bytes_ + kHalvesStart) + kind * kLanes);
    if constexpr (!kTwoLevels) return shared;
    const int field = group * Inputs::kGroup / Block::kGroupWeights * kKinds + kind;
    const Ints own = hn::BitCast(kInts, Factors::unpack(bytes_ + kFactorsStart, field));
    return hn::Mul(shared, hn::ConvertTo(kFloats, hn::Sub(own, hn::Set(kInts, bias))));
  }

  const std::byte* bytes_;
};

template <class Block>
void pack_integers(const Matrix& matrix, int64_t first_row, std::byte* panel) {
  const Block* blocks[kPanelRows];
  for (int row = 0; row < kPanelRows; ++row) {
    blocks[row] = reinterpret_cast<const Block*>(matrix.row(std::min(first_row + row, matrix.rows - 1)));
  }
  for (int64_t column = 0; column < matrix.columns; column += Block::kBlockWeights) {
    for (int tile = 0; tile < kPanelTiles; ++tile, panel += Tile<Block>::kBytes) {
      Tile<Block>::pack(blocks + tile * kLanes, panel);
    }
    for (const Block*& block : blocks) ++block;
  }
}

// One group of a tile with each code in a cell of its own, which is the same for many formats.
template <class Inputs>
struct UnpackedGroup {
  Words codes[Inputs::kGroupSteps];
  Floats scale, offset;
};

// Fills groups[0], groups[kPanelTiles] and so on.
template <class Block, class Inputs>
HWY_NOINLINE void unpack_tile(Tile<Block> tile, UnpackedGroup<Inputs>* HWY_RESTRICT groups) {
  HWY_UNROLL(16)
  for (int group = 0; group < Tile<Block>::kGroups; ++group) {
    UnpackedGroup<Inputs>& unpacked = groups[group * kPanelTiles];
    HWY_UNROLL(16)
    for (int step = 0; step < Inputs::kGroupSteps; ++step) {
      unpacked.codes[step] = tile.codes(group * Inputs::kGroupSteps + step);
    }
    unpacked.scale = tile.scale(group);
    if constexpr (Inputs::kHasOffset) unpacked.offset = tile.offset(group);
  }
}

template <class Block>
void read_integer_row(const std::byte* panel, int row, std::span<float> weights) {
  using Inputs = typename Tile<Block>::Inputs;
  const std::byte* tile = panel + row / kLanes * Tile<Block>::kBytes;
  const size_t lane = row % kLanes;
  UnpackedGroup<Inputs> groups[Tile<Block>::kGroups * kPanelTiles];
  for (auto weight = weights.begin(); weight != weights.end(); tile += kPanelTiles * Tile<Block>::kBytes) {
    unpack_tile(Tile<Block>(tile), groups);
    for (int group = 0; group < Tile<Block>::kGroups; ++group) {
      const UnpackedGroup<Inputs>& unpacked = groups[group * kPanelTiles];
      const float scale = hn::ExtractLane(unpacked.scale, lane);
      const float offset = Block::kHasOffset ? hn::ExtractLane(unpacked.offset, lane) : 0;
      for (const Words& step : unpacked.codes) {
        using Cells = std::array<typename Inputs::Cell, Inputs::kStepValues>;
        for (const int code : std::bit_cast<Cells>(hn::ExtractLane(step, lane))) {
          *weight++ = scale * static_cast<float>(code - Block::kCodeBias) + offset;
        }
      }
    }
  }
}

}  // namespace quern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
