// Weights as a file stores them, turned into floats. Only finding codes and scales is compiled for each format.
#include <cstring>

#include "backends/cpu/block_readers.h"
#include "backends/cpu/rows/row_operations.h"
#include "backends/cpu/shared_pool.h"
#include "backends/row_walks.h"
#include "formats/formats.h"

namespace quern::cpu {
namespace {

constexpr int64_t kTaskWeights = 4096;
constexpr int kChunkWeights = sizeof(RowChunk::codes);

enum : int { kOut, kSource, kId, kOperands };

// Joins the flags in a chunk's codes to the nibbles of its entries, as code_of() does, eight at a time.
template <class Block>
void complete_codes(RowChunk& chunk, int weights) {
  using Codebook = typename Block::Codebook;
  const uint16_t* index = chunk.indexes;
  for (int start = 0; start < weights; start += 8) {
    uint64_t codes = 0, flags = 0;
    for (int i = 0; i < 8; i += Codebook::kEntryWeights) codes |= uint64_t{Codebook::entries()[*index++]} << 4 * i;
    codes = (codes | codes << 16) & 0x0000ffff0000ffff;
    codes = (codes | codes << 8) & 0x00ff00ff00ff00ff;
    codes = (codes | codes << 4) & 0x0f0f0f0f0f0f0f0f;
    std::memcpy(&flags, chunk.codes + start, sizeof flags);
    codes |= flags << (Block::kCodeBits - 1);
    std::memcpy(chunk.codes + start, &codes, sizeof codes);
  }
}

template <class Block>
void decode_blocks(const RowKernels& kernels, const std::byte* blocks, int64_t stride, std::span<float> weights) {
  static const BlockReader read = reader_of(Block::kFormat);
  static constexpr std::array kLevels = {level_word<Block>(0), level_word<Block>(1), level_word<Block>(2),
                                         level_word<Block>(3)};
  constexpr int kGroups = Block::kBlockWeights / Block::kGroupWeights;
  RowChunk chunk;
  std::array<float, kChunkWeights / Block::kGroupWeights> scales, offsets;
  const CodedWeights coded{.codes = chunk.codes,
                           .levels = kHasLevelTable<Block> ? reinterpret_cast<const uint8_t*>(kLevels.data()) : nullptr,
                           .code_bias = Block::kCodeBias,
                           .group_weights = Block::kGroupWeights,
                           .scales = scales.data(),
                           .offsets = Block::kHasOffset ? offsets.data() : nullptr};
  for (size_t start = 0; start < weights.size(); start += kChunkWeights) {
    const int count = static_cast<int>(std::min<size_t>(kChunkWeights, weights.size() - start));
    read(blocks, stride, count / Block::kBlockWeights, chunk);
    if constexpr (Block::kClass == CodeClass::kCodebook) complete_codes<Block>(chunk, count);
    for (int i = 0; i < count / Block::kBlockWeights; ++i, blocks += stride) {
      const Block& block = *reinterpret_cast<const Block*>(blocks);
#pragma GCC unroll 16
      for (int group = 0; group < kGroups; ++group) {
        const GroupScaling<Block> scaling(block, group);
        scales[i * kGroups + group] = scaling.scale;
        if constexpr (Block::kHasOffset) offsets[i * kGroups + group] = scaling.offset;
      }
    }
    kernels.decode(coded, weights.subspan(start, count));
  }
}

template <class Block>
void decode_floats(const RowKernels& /*kernels*/, const std::byte* blocks, int64_t stride, std::span<float> weights) {
  read_floats({blocks, Block::kType, {}, {}, {}}, 0, stride / int64_t{sizeof(Block)}, weights);
}

// With `ids`, the rows are those that they pick from a table.
void decode_rows(const RowKernels& kernels, const Blocks& blocks, const ConstTensor* ids, const Walk<kOperands>& rows,
                 const Tensor& out, Stream stream) {
  void (*decode)(const RowKernels&, const std::byte*, int64_t, std::span<float>) = nullptr;
  visit_format(blocks.format, [&]<class Block>(std::type_identity<Block>) {
    if constexpr (Block::kClass == CodeClass::kFloat) {
      decode = decode_floats<Block>;
    } else {
      decode = decode_blocks<Block>;
    }
  });
  const int64_t columns = out.shape[3], parts = (columns + kTaskWeights - 1) / kTaskWeights;
  const int64_t part_bytes = kTaskWeights / format_info(blocks.format).block_weights * blocks.strides[3];
  const Divisor divisor(parts);
  SharedPool(stream, work_on(out))->for_each(rows.count() * parts, [&](int64_t row, int /*thread*/) {
    const int64_t part = divisor.take_remainder(row), start = part * kTaskWeights;
    const Offsets<kOperands> at = rows[row];
    const std::byte* source = static_cast<const std::byte*>(blocks.data) + at[kSource] + part * part_bytes;
    if (ids != nullptr) source += read_index(*ids, at[kId]) * blocks.strides[2];
    alignas(kCacheLine) std::array<float, kTaskWeights> buffer;
    const size_t count = std::min(kTaskWeights, columns - start);
    fill_floats(out, at[kOut] + start * out.strides[3], out.strides[3], {buffer.data(), count}, [&](float* weights) {
      decode(kernels, source, blocks.strides[3], {weights, count});
    });
  });
}

}  // namespace

void CpuRows::dequantize(const Blocks& blocks, const Tensor& out, Stream stream) const {
  decode_rows(kernels_, blocks, nullptr, Walk(Axes<kOperands>::of(out.shape, 3, {out.strides, blocks.strides})), out,
              stream);
}

void CpuRows::get_rows(const Blocks& table, const ConstTensor& ids, const Tensor& out, Stream stream) const {
  decode_rows(kernels_, table, &ids, Walk(picked_rows(ids, out)), out, stream);
}

}  // namespace quern::cpu
