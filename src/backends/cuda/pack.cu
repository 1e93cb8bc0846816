#include "backends/cuda/pack.h"

#include "backends/cuda/tile.cuh"

namespace quern::cuda {

// The rows of one part, in the file's layout. Index 0 is for the first row of each pair, and 1 for the second.
struct SourceRows {
  const std::byte* weights[2];
  const float* bias[2];
  int rows, columns;
  Epilogue epilogue;
  int row_tiles, column_tiles;
  float4* pairs;  // to fill in

  // Null in the padding.
  template <class Block>
  __device__ const Block* block(int row_tile, int pair, int second, int column) const {
    const int row = output_of(epilogue, row_tile, pair, second);
    if (row >= rows || column >= columns) return nullptr;
    return reinterpret_cast<const Block*>(weights[second]) +
           (static_cast<size_t>(row) * columns + column) / Block::kBlockWeights;
  }
};

namespace {

constexpr int kWarps = 8;

// A tile's weights come out 2^-shift times too small, apart from the row's own power of two.
template <class Block>
__device__ int code_shift(int second) {
  if constexpr (Block::kClass == CodeClass::kFloat) {
    return 0;
  } else {
    return 24 - second * TileLayout<Block>::kSecondRowShift;
  }
}

// The largest f16 that reading the block involves, before the row's power of two.
template <class Block>
__device__ float largest_factor(const Block& block, int second) {
  if constexpr (Block::kClass == CodeClass::kFloat) {
    return fabsf(block.value());
  } else {
    int group_scale = 1;
    for (int group = 0; group < Block::kBlockWeights / Block::kGroupWeights; ++group) {
      group_scale = max(group_scale, abs(block.group_scale(group)));
    }
    const int offset_shift = (TileLayout<Block>::kTwoLevels ? 24 : 1) - code_shift<Block>(second);
    return fmaxf(fabsf(block.scale().value()) * group_scale, ldexpf(fabsf(block.offset().value()), offset_shift));
  }
}

// A warp picks one row's power of two, so that its largest factor lands just under 2^15.
template <class Block>
__global__ void measure_rows(const __grid_constant__ SourceRows source) {
  const int index = blockIdx.x * kWarps + warp_index();
  const int row_tile = index / kTileRows, pair = index % kTileRows / 2, second = index % 2;
  float largest = 0;
  for (int column = lane_index() * Block::kBlockWeights;; column += kWarpSize * Block::kBlockWeights) {
    const Block* block = source.block<Block>(row_tile, pair, second, column);
    if (block == nullptr) break;
    largest = fmaxf(largest, largest_factor(*block, second));
  }
  const int exponent = 14 - max(-60, min(ilogbf(lanes_max(largest)), 127));
  if (lane_index() != 0) return;
  const int row = output_of(source.epilogue, row_tile, pair, second);
  float* entry = &source.pairs[index / 2].x + second;
  entry[0] = ldexpf(1, code_shift<Block>(second) - exponent);
  entry[2] = source.bias[second] != nullptr && row < source.rows ? source.bias[second][row] : 0;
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

__device__ uint32_t half_bits(float value) { return __half_as_ushort(__float2half_rn(value)); }

// One lane's view of the tile that its warp writes.
template <class Block>
struct TileWriter {
  using Layout = TileLayout<TileFormat<Block>>;

  const SourceRows& source;
  int row_tile, column_tile;
  std::byte* tile;

  // read(block, index in the block, the row's power of two), or 0 in the padding.
  template <class Read>
  __device__ uint32_t at(int second, int weight, Read read) const {
    const int column = column_tile * kTileColumns + lane_column(weight);
    const Block* block = source.block<Block>(row_tile, quad_index(), second, column);
    if (block == nullptr) return 0;
    const float factor = (&source.pairs[row_tile * kTilePairs + quad_index()].x)[second];
    return read(*block, column % Block::kBlockWeights, ldexpf(1, code_shift<Block>(second)) / factor);
  }

  __device__ void write_codes() const {
    const auto code = [](const Block& block, int index, float power) -> uint32_t {
      if constexpr (Block::kClass == CodeClass::kFloat) {
        return half_bits(block.value() * power);
      } else {
        return block.code(index);
      }
    };
    const auto store = [&](int index, uint32_t word) {
      reinterpret_cast<uint32_t*>(tile)[(index / 4 * kWarpSize + lane_index()) * 4 + index % 4] = word;
    };
    StreamWriter<decltype(store)> codes{store};
#pragma unroll 1
    for (int weight = 0; weight < 64; weight += 2) {
      for (int second = 0; second < 2; ++second) {
        codes.put(at(second, weight, code), at(second, weight + 1, code), Layout::kCodeBits);
      }
    }
  }

  // The f16 scale (kind 0) or offset (kind 1) of a weight's block.
  __device__ uint32_t block_factor(int kind, int second, int weight) const {
    // With two levels, the group's offset is read as a subnormal, which stands in for 2^-24.
    const int offset_shift = (Layout::kTwoLevels ? 24 : 0) - code_shift<Block>(second);
    return at(second, weight, [&](const Block& block, int, float power) {
      return half_bits(power * (kind == 0 ? block.scale().value() : ldexpf(block.offset().value(), offset_shift)));
    });
  }

  __device__ uint32_t lane_factor(int kind, int second, int weight) const {
    if (!Layout::kTwoLevels) return block_factor(kind, second, weight);
    return at(second, weight, [&](const Block& block, int index, float) {
      const int group = index / Block::kGroupWeights;
      return kind == 0 ? block.group_scale(group) + Block::kGroupScaleBias : block.group_offset(group);
    });
  }

  __device__ void write_factors() const {
    const auto store = [&](int index, uint32_t word) {
      reinterpret_cast<uint32_t*>(tile + Layout::kFactorsAt)[index * kWarpSize + lane_index()] = word;
    };
    StreamWriter<decltype(store)> factors{store};
    for (int weight = 0; weight < 64; weight += Block::kGroupWeights) {
      for (int kind = 0; kind < Layout::kFactorKinds; ++kind) {
        factors.put(lane_factor(kind, 0, weight), lane_factor(kind, 1, weight), Layout::kFactorBits);
      }
    }
    if (factors.bits > 8) {
      factors.put(0, 0, 16 - factors.bits);
    } else if (factors.bits > 0) {
      reinterpret_cast<uint16_t*>(tile + Layout::kOddBytesAt)[lane_index()] = factors.low | factors.high << 8;
    }
    if (const int kind = place_in_quad(); Layout::kTwoLevels && kind < Layout::kFactorKinds) {
      reinterpret_cast<uint32_t*>(tile + Layout::kPairsAt)[kind * kTilePairs + quad_index()] =
          block_factor(kind, 0, 0) | block_factor(kind, 1, 0) << 16;
    }
  }
};

template <class Block>
__global__ void write_tiles(const __grid_constant__ SourceRows source, std::byte* tiles) {
  const int index = blockIdx.x * kWarps + warp_index();
  if (index >= source.row_tiles * source.column_tiles) return;
  const TileWriter<Block> writer{source, index / source.column_tiles, index % source.column_tiles,
                                 tiles + static_cast<size_t>(index) * TileLayout<TileFormat<Block>>::kBytes};
  writer.write_codes();
  if constexpr (Block::kClass != CodeClass::kFloat) writer.write_factors();
}

int row_tiles_of(const Projection& projection, Epilogue epilogue) {
  const int rows = static_cast<int>(projection.weights.rows);
  // A tile of padding alone would give decode a result that nobody awaits (relay.cuh).
  if (epilogue == Epilogue::kStore || epilogue == Epilogue::kAccumulate) return divide_up(rows, kTileRows);
  return round_up(rows, kTileColumns) / (epilogue == Epilogue::kGate ? kTilePairs : kTileRows);
}

Projection widened(const Projection& projection, std::vector<float>& storage) {
  const Matrix& matrix = projection.weights;
  storage.resize(matrix.rows * matrix.columns);
  dequantize(matrix.format, matrix.data, storage);
  return {{F32::kFormat, matrix.rows, matrix.columns, reinterpret_cast<const std::byte*>(storage.data())},
          projection.bias};
}

}  // namespace

PackedMatrix Packer::pack(const std::vector<const Projection*>& projections, Epilogue epilogue) {
  const size_t parts = epilogue == Epilogue::kGate ? 1 : projections.size();
  PackedMatrix matrix{};
  for (size_t i = 0; i < parts; ++i) matrix.row_tiles += row_tiles_of(*projections[i], epilogue);
  matrix.column_tiles = static_cast<int>(divide_up(projections[0]->weights.columns, kTileColumns));
  float4* pairs = arena_.zeros<float4>(static_cast<size_t>(matrix.row_tiles) * kTilePairs);
  matrix.pairs = pairs;

  int first_row_tile = 0;
  for (size_t i = 0; i < parts; ++i) {
    const Projection& first = *projections[i];
    const Projection& second = epilogue == Epilogue::kGate ? *projections[1] : first;
    const SourceRows rows{.rows = static_cast<int>(first.weights.rows),
                          .columns = static_cast<int>(first.weights.columns),
                          .epilogue = epilogue,
                          .row_tiles = row_tiles_of(first, epilogue),
                          .column_tiles = matrix.column_tiles,
                          .pairs = pairs + first_row_tile * kTilePairs};
    MatrixPart& part = matrix.parts[i];
    if (first.weights.format == second.weights.format) {
      part = pack_part(first, second, rows);
    } else {  // a tile has one format, and f16 is what both would be decoded to
      std::vector<float> storage[2];
      part = pack_part(widened(first, storage[0]), widened(second, storage[1]), rows);
    }
    part.first_row_tile = first_row_tile;
    part.end_row_tile = first_row_tile += rows.row_tiles;
  }
  return matrix;
}

MatrixPart Packer::pack_part(const Projection& first, const Projection& second, SourceRows rows) {
  const int sources = rows.epilogue == Epilogue::kGate ? 2 : 1;
  const size_t bias_at = round_up(first.weights.bytes(), 16);
  const size_t source_bytes = bias_at + rows.rows * sizeof(float);
  if (sources * source_bytes > staging_bytes_) {
    staging_.reset();
    staging_bytes_ = 0;
    staging_ = allocate_device(sources * source_bytes);
    staging_bytes_ = sources * source_bytes;
  }
  for (int i = 0; i < 2; ++i) {
    const Projection& projection = i == 0 ? first : second;
    const size_t at = i % sources * source_bytes;
    rows.weights[i] = staging_.get() + at;
    rows.bias[i] = projection.bias.empty() ? nullptr : reinterpret_cast<const float*>(staging_.get() + at + bias_at);
    if (i == sources) break;
    stage(at, projection.weights.data, projection.weights.bytes());
    stage(at + bias_at, projection.bias.data(), projection.bias.size() * sizeof(float));
  }

  MatrixPart part{};
  visit_format(first.weights.format, [&]<class Block>(std::type_identity<Block>) {
    const int count = rows.row_tiles * rows.column_tiles;
    part.format = TileFormat<Block>::kFormat;
    part.tile_bytes = TileLayout<TileFormat<Block>>::kBytes;
    std::byte* tiles = arena_.zeros<std::byte>(static_cast<size_t>(count) * part.tile_bytes);
    part.tiles = tiles;
    measure_rows<Block><<<rows.row_tiles * kTileRows / kWarps, kWarps * kWarpSize, 0, queue_.stream()>>>(rows);
    write_tiles<Block><<<divide_up(count, kWarps), kWarps * kWarpSize, 0, queue_.stream()>>>(rows, tiles);
  });
  check(cudaGetLastError(), "repacking weights");
  return part;
}

void Packer::stage(size_t at, const void* data, size_t bytes) {
  if (bytes == 0) return;
  check(cudaMemcpyAsync(staging_.get() + at, data, bytes, cudaMemcpyHostToDevice, queue_.stream()),
        "uploading weights");
}

}  // namespace quern::cuda
