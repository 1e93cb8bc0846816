// How a warp writes a tile (layout.cuh) from blocks in the file's layout.
#pragma once

#include "backends/cuda/tiles/layout.cuh"

namespace quern::cuda {

// The rows of one part. Index 0 is for the first row of each pair, and 1 for the second.
struct SourceRows {
  Blocks weights[2];
  const float* bias[2];
  Epilogue epilogue;
  int row_tiles, all_row_tiles;  // of this part and of all, in each matrix of the stack
  int column_tiles;
  float4* pairs;  // to fill in

  [[nodiscard]] __device__ float4& pair(int row_tile, int pair) const {
    return pairs[(static_cast<size_t>(row_tile / row_tiles) * all_row_tiles + row_tile % row_tiles) * kTilePairs +
                 pair];
  }

  [[nodiscard]] __device__ int row_of(int row_tile, int pair, int second) const {
    return output_of(epilogue, row_tile % row_tiles, pair, second);
  }

  // Null in the padding.
  [[nodiscard]] __device__ const std::byte* row(int row_tile, int pair, int second) const {
    const Blocks& blocks = weights[second];
    const int index = row_of(row_tile, pair, second), matrix = row_tile / row_tiles, inner = blocks.shape[1];
    if (index >= blocks.shape[2]) return nullptr;
    return static_cast<const std::byte*>(blocks.data) + matrix / inner * blocks.strides[0] +
           matrix % inner * blocks.strides[1] + index * blocks.strides[2];
  }

  template <class Block>
  __device__ const Block* block(const std::byte* row, int column) const {
    if (row == nullptr || column >= weights[0].shape[3]) return nullptr;
    return reinterpret_cast<const Block*>(row + column / Block::kBlockWeights * weights[0].strides[3]);
  }
};

// A tile's weights come out 2^-shift times too small, apart from the row's own power of two.
template <class Block>
__device__ int code_shift(int second) {
  if constexpr (Block::kClass == CodeClass::kFloat) {
    return 0;
  } else {
    return 24 - TileLayout<Block>::row_shift(second);
  }
}

// Appends fields to the two streams that stream_field() reads, and hands over each full word.
template <class Store>
struct StreamWriter {
  Store store;
  uint32_t low = 0, high = 0;
  int bits = 0, words = 0;

  __device__ void put(uint32_t low_field, uint32_t high_field, int field_bits) {
    low |= low_field << bits;
    high |= high_field << bits;
    bits += field_bits;
    if (bits < 16) return;
    store(words++, (low & 0xffff) | high << 16);
    low >>= 16, high >>= 16, bits -= 16;
  }
};

// The same for one string of bits.
template <class Store>
struct StringWriter {
  Store store;
  uint64_t pending = 0;
  int bits = 0, words = 0;

  __device__ void put(uint32_t field, int field_bits) {
    pending |= uint64_t{field} << bits;
    bits += field_bits;
    if (bits < 32) return;
    store(words++, static_cast<uint32_t>(pending));
    pending >>= 32, bits -= 32;
  }
  __device__ void finish() { put(0, 31); }
};

__device__ inline uint32_t half_bits(float value) { return __half_as_ushort(__float2half_rn(value)); }

// One lane's view of the tile that its warp writes.
template <class Block>
class TileWriter {
 public:
  __device__ TileWriter(const SourceRows& source, int row_tile, int column_tile, std::byte* tile)
      : source_(source), column_tile_(column_tile), tile_(tile) {
    const float4 factors = source.pair(row_tile, quad_index());
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      rows_[second] = source.row(row_tile, quad_index(), second);
      powers_[second] = ldexpf(1, code_shift<Block>(second)) / (second == 0 ? factors.x : factors.y);
    }
  }

  __device__ void write() const {
    if constexpr (kHasLevelTable<Block>) {
      write_runs();
    } else if constexpr (Block::kClass == CodeClass::kTernary) {
      write_ternary_streams();
    } else {
      write_streams();
    }
    if constexpr (Block::kClass != CodeClass::kFloat) write_factors();
  }

 private:
  using Layout = TileLayout<TileFormat<Block>>;

  // read(block, index in the block), or 0 in the padding.
  template <class Read>
  __device__ uint32_t at(int second, int weight, Read read) const {
    const int column = column_tile_ * kTileColumns + lane_column(weight);
    const Block* block = source_.block<Block>(second == 0 ? rows_[0] : rows_[1], column);
    return block == nullptr ? 0 : read(*block, column % Block::kBlockWeights);
  }
  __device__ float power(int second) const { return second == 0 ? powers_[0] : powers_[1]; }

  __device__ uint32_t code(int second, int weight) const {
    return at(second, weight, [&](const Block& block, int index) -> uint32_t {
      if constexpr (Block::kClass == CodeClass::kFloat) {
        return half_bits(block.value() * power(second));
      } else {
        return block.code(index);
      }
    });
  }

  __device__ auto code_store() const {
    return [this](int index, uint32_t word) {
      const auto address = [&](int byte) { return tile_ + lane_byte_offset<Layout::kCodeBytes>(byte); };
      if (index < Layout::kCodeBytes / 4) {
        *reinterpret_cast<uint32_t*>(address(4 * index)) = word;
        return;
      }
      for (int byte = 4 * index; byte < Layout::kCodeBytes; ++byte, word >>= 8) *address(byte) = std::byte(word);
    };
  }

  __device__ void write_streams() const {
    StreamWriter<decltype(code_store())> codes{code_store()};
#pragma unroll 1
    for (int i = 0; i < kLaneWeights; ++i)
      codes.put(code(i % 2, i / 2 * 2), code(i % 2, i / 2 * 2 + 1), Layout::kCodeBits);
  }

  __device__ void write_ternary_streams() const {
    StringWriter<decltype(code_store())> bytes{code_store()};
#pragma unroll 1
    for (int byte = 0; byte < Layout::kCodeBytes; ++byte) {
      uint32_t number = 0;
#pragma unroll 1
      for (int i = byte / 2 * 5; i < byte / 2 * 5 + 5; ++i)
        number = 3 * number + (i < kLaneWeights ? code(i % 2, i / 2 * 2 + byte % 2) : 0);
      bytes.put(divide_up(number * 256, 243), 8);
    }
    bytes.finish();
  }

  // read() for weight i of a quarter's run.
  template <class Read>
  __device__ uint32_t in_run(int quarter, int run, int i, Read read) const {
    return at(run % 2, 16 * quarter + run / 2 * 8 + i, read);
  }

  __device__ uint32_t flags(int quarter) const {
    uint32_t flags = 0;
#pragma unroll 1
    for (int bit = 0; bit < CodebookFields<Block>::kFlagBits; ++bit) {
      flags |= in_run(quarter, bit % 4, bit / 4, [](const Block& block, int i) { return block.flag(i); }) << bit;
    }
    uint32_t parities = flags;
    for (int distance = 4; distance < 32; distance *= 2) parities ^= parities << distance;
    return Block::kHasEvenFlags ? parities & 0x0fffffff : flags;
  }

  __device__ void write_runs() const {
    StringWriter<decltype(code_store())> string{code_store()};
#pragma unroll 1
    for (int quarter = 0; quarter < kTileQuarters; ++quarter) {
      if constexpr (Block::kClass == CodeClass::kCodebook) {
        using Codebook = Block::Codebook;
        string.put(flags(quarter), CodebookFields<Block>::kFlagBits);
        const auto index = [](const Block& block, int i) { return block.index(i / Codebook::kEntryWeights); };
#pragma unroll 1
        for (int i = 0; i < 32; i += Codebook::kEntryWeights)
          string.put(in_run(quarter, i / 8, i % 8, index), Codebook::kIndexBits);
      } else {
#pragma unroll 1
        for (int i = 0; i < 32; ++i)
          string.put(in_run(quarter, i / 8, i % 8, [](const Block& block, int at) { return block.code(at); }), 4);
      }
    }
    string.finish();
  }

  // The f16 scale (kind 0) or offset (kind 1) of a weight.
  __device__ uint32_t float_factor(int kind, int second, int weight) const {
    // With two levels, the group's offset is read as a subnormal, which stands in for 2^-24.
    const int offset_shift = (Layout::kTwoLevels ? 24 : 0) - code_shift<Block>(second);
    return at(second, weight, [&](const Block& block, int index) {
      const float scale = scale_of(block, index / Block::kGroupWeights).value() * Block::kUnit;
      return half_bits(power(second) * (kind == 0 ? scale : ldexpf(block.offset().value(), offset_shift)));
    });
  }

  __device__ uint32_t lane_factor(int kind, int second, int weight) const {
    if (!Layout::kTwoLevels) return float_factor(kind, second, weight) >> Layout::kFactorShift;
    return at(second, weight, [&](const Block& block, int index) {
      const int group = index / Block::kGroupWeights;
      return kind == 0 ? group_scale_field(block, group) : block.group_offset(group);
    });
  }

  __device__ void write_factors() const {
    const auto store = [&](int index, uint32_t word) {
      reinterpret_cast<uint32_t*>(tile_ + Layout::kFactorsAt)[index * kWarpSize + lane_index()] = word;
    };
    StreamWriter<decltype(store)> factors{store};
#pragma unroll 1
    for (int weight = 0; weight < kLaneWeights; weight += Block::kGroupWeights) {
      for (int kind = 0; kind < Layout::kFactorKinds; ++kind) {
        factors.put(lane_factor(kind, 0, weight), lane_factor(kind, 1, weight), Layout::kFactorBits);
      }
    }
    if (factors.bits > 8) {
      factors.put(0, 0, 16 - factors.bits);
    } else if (factors.bits > 0) {
      reinterpret_cast<uint16_t*>(tile_ + Layout::kOddBytesAt)[lane_index()] = factors.low | factors.high << 8;
    }
    if (const int kind = place_in_quad(); Layout::kTwoLevels && kind < Layout::kFactorKinds) {
      reinterpret_cast<uint32_t*>(tile_ + Layout::kPairsAt)[kind * kTilePairs + quad_index()] =
          float_factor(kind, 0, 0) | float_factor(kind, 1, 0) << 16;
    }
  }

  const SourceRows& source_;
  int column_tile_;
  std::byte* tile_;
  const std::byte* rows_[2];
  float powers_[2];  // that each row's scales are stored times
};

}  // namespace quern::cuda
