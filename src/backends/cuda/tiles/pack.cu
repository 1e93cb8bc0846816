#include "backends/cuda/tiles/pack.h"

#include <cstring>

#include "backends/cuda/tiles/writer.cuh"

namespace quern::cuda {
namespace {

constexpr int kWarps = 8;
constexpr size_t kStagingAlignment = 16;

// The largest f16 that reading the block involves, before the row's power of two.
template <class Block>
__device__ float largest_factor(const Block& block, int second) {
  if constexpr (Block::kClass == CodeClass::kFloat) {
    return fabsf(block.value());
  } else {
    const int offset_shift = (TileLayout<Block>::kTwoLevels ? 24 : 1) - code_shift<Block>(second);
    float largest = ldexpf(fabsf(block.offset().value()), offset_shift);
#pragma unroll 1
    for (int group = 0; group < Block::kBlockWeights / Block::kGroupWeights; ++group) {
      largest =
          fmaxf(largest, fabsf(scale_of(block, group).value()) * Block::kUnit * max(1, abs(block.group_scale(group))));
    }
    return largest;
  }
}

// A warp picks one row's power of two, so that its largest factor lands just under 2^15.
template <class Block>
__global__ void measure_rows(const __grid_constant__ SourceRows source) {
  const int row_tile = blockIdx.x, pair = warp_index() / 2, second = warp_index() % 2;
  const std::byte* row = source.row(row_tile, pair, second);
  float largest = 0;
  for (int column = lane_index() * Block::kBlockWeights;; column += kWarpSize * Block::kBlockWeights) {
    const Block* block = source.block<Block>(row, column);
    if (block == nullptr) break;
    largest = fmaxf(largest, largest_factor(*block, second));
  }
  const int exponent = 14 - max(-100, min(ilogbf(lanes_max(largest)), 127));
  if (lane_index() != 0) return;
  float* entry = &source.pair(row_tile, pair).x + second;
  entry[0] = ldexpf(1, code_shift<Block>(second) - exponent);
  entry[2] =
      source.bias[second] != nullptr && row != nullptr ? source.bias[second][source.row_of(row_tile, pair, second)] : 0;
}

template <class Block>
__global__ void write_tiles(const __grid_constant__ SourceRows source, std::byte* tiles, int64_t count) {
  const int64_t index = int64_t{blockIdx.x} * kWarps + warp_index();
  if (index >= count) return;
  TileWriter<Block>(source, index / source.column_tiles, index % source.column_tiles,
                    tiles + index * TileLayout<TileFormat<Block>>::kBytes)
      .write();
}

int row_tiles_of(int rows, Epilogue epilogue) {
  // A tile of padding alone would give decode a result that nobody awaits (relay.cuh).
  if (epilogue == Epilogue::kStore || epilogue == Epilogue::kAccumulate) return divide_up(rows, kTileRows);
  return round_up(rows, kTileColumns) / (epilogue == Epilogue::kGate ? kTilePairs : kTileRows);
}

template <class Block>
constexpr int codebook_bytes() {
  if constexpr (Block::kClass == CodeClass::kCodebook)
    return sizeof(typename Block::Codebook::Entry) << Block::Codebook::kIndexBits;
  return 0;
}

std::vector<std::byte> dense_copy(const Blocks& blocks) {
  const FormatInfo& info = format_info(blocks.format);
  std::vector<std::byte> copy(info.bytes(blocks.shape.elements()));
  const Extents& strides = blocks.strides;
  const int64_t rows = blocks.shape[2], inner = blocks.shape[1];
  std::byte* to = copy.data();
  for (int64_t i = 0; i < blocks.shape[0] * inner * rows; ++i) {
    const std::byte* row = static_cast<const std::byte*>(blocks.data) + i / rows / inner * strides[0] +
                           i / rows % inner * strides[1] + i % rows * strides[2];
    for (int64_t block = 0; block < blocks.shape[3] / info.block_weights; ++block, to += info.block_bytes) {
      std::memcpy(to, row + block * strides[3], info.block_bytes);
    }
  }
  return copy;
}

bool is_dense(const Blocks& blocks) {
  const Extents dense = blocks.dense_strides();
  for (int i = 0; i < kMaxRank; ++i) {
    if (blocks.shape[i] > 1 && blocks.strides[i] != dense[i]) return false;
  }
  return true;
}

}  // namespace

PackedMatrix Packer::pack(const std::vector<const Projection*>& projections, Epilogue epilogue, int matrices) {
  size_t bytes = 0;
  for (const Projection* projection : projections) {
    bytes += projection->weights.bytes() + std::span(projection->bias).size_bytes() + 2 * kStagingAlignment;
  }
  reserve_staging(bytes);
  std::vector<SourceRows> parts;
  for (const auto* projection : projections) {
    const auto& [matrix, bias] = *projection;
    const Blocks blocks{
        stage(matrix.data, matrix.bytes()), matrix.format, {1, matrices, matrix.rows / matrices, matrix.columns}};
    const auto* staged_bias = reinterpret_cast<const float*>(stage(bias.data(), std::span(bias).size_bytes()));
    if (epilogue != Epilogue::kGate || parts.empty()) parts.push_back({{blocks}, {staged_bias}, epilogue});
    parts.back().weights[1] = blocks;
    parts.back().bias[1] = staged_bias;
  }
  return pack_parts(parts);
}

PackedMatrix Packer::pack(const Blocks& blocks) {
  Blocks on_device = blocks;
  if (blocks.device.kind != DeviceKind::kCuda) {
    const size_t bytes = format_info(blocks.format).bytes(blocks.shape.elements());
    reserve_staging(bytes);
    on_device = {stage(is_dense(blocks) ? blocks.data : dense_copy(blocks).data(), bytes), blocks.format, blocks.shape};
  }
  SourceRows part{{on_device, on_device}, {}, Epilogue::kStore};
  return pack_parts({&part, 1});
}

PackedMatrix Packer::pack_parts(std::span<SourceRows> parts) {
  PackedMatrix matrix{};
  const Shape& shape = parts[0].weights[0].shape;
  const int64_t matrices = shape[0] * shape[1];
  matrix.column_tiles = std::max(1, static_cast<int>(divide_up(shape[3], kTileColumns)));
  for (SourceRows& source : parts) {
    matrix.row_tiles += source.row_tiles = row_tiles_of(static_cast<int>(source.weights[0].shape[2]), source.epilogue);
  }
  float4* pairs = arena_.zeros<float4>(matrices * matrix.row_tiles * kTilePairs);
  matrix.pairs = pairs;

  int first_row_tile = 0;
  for (size_t i = 0; i < parts.size(); ++i) {
    SourceRows& source = parts[i];
    source.all_row_tiles = matrix.row_tiles;
    source.column_tiles = matrix.column_tiles;
    source.pairs = pairs + first_row_tile * kTilePairs;
    visit_format(source.weights[0].format, [&]<class Block>(std::type_identity<Block>) {
      constexpr int kTileBytes = TileLayout<TileFormat<Block>>::kBytes;
      const int64_t row_tiles = matrices * source.row_tiles, count = row_tiles * matrix.column_tiles;
      std::byte* tiles = arena_.zeros<std::byte>(count * kTileBytes);
      matrix.parts[i] = {tiles,          place_of<TileFormat<Block>>(AllFormats{}),
                         kTileBytes,     place_codebook(Block::kFormat),
                         first_row_tile, first_row_tile + source.row_tiles};
      measure_rows<Block><<<row_tiles, kTileRows * kWarpSize, 0, arena_.stream()>>>(source);
      write_tiles<Block><<<divide_up(count, kWarps), kWarps * kWarpSize, 0, arena_.stream()>>>(source, tiles, count);
    });
    check(cudaGetLastError(), "repacking weights");
    first_row_tile += source.row_tiles;
  }
  matrix.codebooks = {codebooks_, codebook_bytes_};
  return matrix;
}

int Packer::place_codebook(Format format) {
  int place = 0;
  visit_format(format, [&]<class Block>(std::type_identity<Block>) {
    if constexpr (Block::kClass == CodeClass::kCodebook) {
      constexpr int kRoom = []<class... Blocks>(FormatList<Blocks...>) {
        return (codebook_bytes<Blocks>() + ...);
      }(AllFormats{});
      if (codebooks_ == nullptr) codebooks_ = arena_.zeros<std::byte>(kRoom);
      const auto [found, is_new] = codebook_places_.emplace(Block::Codebook::entries(), codebook_bytes_);
      place = found->second;
      if (!is_new) return;
      check(cudaMemcpyAsync(codebooks_ + place, found->first, codebook_bytes<Block>(), cudaMemcpyHostToDevice,
                            arena_.stream()),
            "uploading a codebook");
      codebook_bytes_ += codebook_bytes<Block>();
    }
  });
  return place;
}

void Packer::reserve_staging(size_t bytes) {
  staged_bytes_ = 0;
  if (bytes <= staging_bytes_) return;
  staging_.reset();
  staging_bytes_ = 0;
  staging_ = allocate_device(bytes);
  staging_bytes_ = bytes;
}

// A copy from pageable memory has read its source by the time that it returns.
const std::byte* Packer::stage(const void* data, size_t bytes) {
  if (bytes == 0) return nullptr;
  std::byte* copy = staging_.get() + staged_bytes_;
  staged_bytes_ += round_up(bytes, kStagingAlignment);
  check(cudaMemcpyAsync(copy, data, bytes, cudaMemcpyHostToDevice, arena_.stream()), "uploading weights");
  return copy;
}

}  // namespace quern::cuda
