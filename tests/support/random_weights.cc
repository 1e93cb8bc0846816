#include "support/random_weights.h"

#include <hwy/base.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "backends/draw.h"

namespace quern::test {
namespace {

constexpr size_t kGuardBytes = 1024;
constexpr std::byte kNanByte{0xff};  // a run of these is a NaN in every float format

Half to_half(float value) { return {hwy::BitCastScalar<uint16_t>(hwy::F16FromF32(value))}; }

void set_weight(F32& block, float value) { block.weight = value; }
void set_weight(F16& block, float value) { block.weight = to_half(value); }
void set_weight(BF16& block, float value) { block.high_bits = std::bit_cast<uint32_t>(value) >> 16; }

// Makes read(block) give `value`. The field is found by probing, so that a new format needs no code here.
template <class Block, class Read>
void set_field(Block& block, Read read, float value) {
  using Halves = std::array<Half, sizeof(Block) / sizeof(Half)>;
  static const auto field = [&] {
    for (size_t index = 0; index < Halves{}.size(); ++index) {
      Halves probe{};
      probe[index] = to_half(1);
      if (const float sign = read(std::bit_cast<Block>(probe)).value(); sign != 0) return std::pair(index, sign);
    }
    return std::pair(size_t{0}, NAN);
  }();
  const Half half = to_half(value * field.second);
  std::memcpy(reinterpret_cast<std::byte*>(&block) + field.first * sizeof half, &half, sizeof half);
}

template <class Block>
void set_scale_and_offset(Block& block, float scale, float offset) {
  set_field(
      block, [](const Block& probe) { return probe.scale(); }, scale);
  if constexpr (Block::kHasOffset)
    set_field(
        block, [](const Block& probe) { return probe.offset(); }, offset);
}

// Weight i at a scale of 1 and with no offset.
template <class Block>
float unscaled_weight(const Block& block, int i) {
  return static_cast<float>(block.group_scale(i / Block::kGroupWeights) *
                            (Block::level(block.code(i)) - Block::kCodeBias));
}

}  // namespace

uint64_t RandomWeights::bits() { return scramble(state_++); }

// The sum of four uniform numbers: nearly normal, with a mean of 0 and a deviation of 1.
float RandomWeights::unit_noise() {
  const auto parts = std::bit_cast<std::array<int16_t, 4>>(bits());
  return static_cast<float>(parts[0] + parts[1] + parts[2] + parts[3] + 2) * (std::sqrt(3.F) / 0x1p16F);
}

template <class Block>
std::span<Block> RandomWeights::allocate(Matrix& matrix) {
  std::byte* data = buffers_->emplace_back(alignof(Block) + matrix.bytes() + kGuardBytes, kNanByte).data();
  matrix.data = data + alignof(Block);
  return {reinterpret_cast<Block*>(data + alignof(Block)), matrix.bytes() / sizeof(Block)};
}

template <class Block>
Block RandomWeights::random_block(float rms) {
  Block block{};
  if constexpr (Block::kClass == CodeClass::kFloat) {
    set_weight(block, rms * unit_noise());
  } else {
    std::array<uint64_t, sizeof(Block) / 8 + 1> noise{};
    std::generate(noise.begin(), noise.end(), [&] { return bits(); });
    std::memcpy(static_cast<void*>(&block), noise.data(), sizeof block);

    std::array<float, Block::kBlockWeights> weights{};
    float sum = 0;
    float offset_sum = 0;
    for (int i = 0; i < Block::kBlockWeights; ++i) {
      sum += weights[i] = unscaled_weight(block, i);
      offset_sum += static_cast<float>(block.group_offset(i / Block::kGroupWeights));
    }
    // As in real files, an offset centres the weights, and a scale without one has either sign.
    const float offset = Block::kHasOffset ? -sum / offset_sum : 0;
    const float sign = Block::kHasOffset || bits() % 2 == 0 ? 1 : -1;
    float squares = 0;
    for (int i = 0; i < Block::kBlockWeights; ++i) {
      const float weight = weights[i] + offset * static_cast<float>(block.group_offset(i / Block::kGroupWeights));
      squares += weight * weight;
    }
    const float scale = sign * rms * (1 + unit_noise() / 4) / std::sqrt(squares / Block::kBlockWeights);
    set_scale_and_offset(block, scale, scale * offset);
  }
  return block;
}

Matrix RandomWeights::matrix(Format format, int64_t rows, int64_t columns, float rms) {
  Matrix matrix{format, rows, columns};
  visit_format(format, [&]<class Block>(std::type_identity<Block>) {
    for (Block& block : allocate<Block>(matrix)) block = random_block<Block>(rms);
  });
  return matrix;
}

Matrix RandomWeights::constant_matrix(Format format, int64_t rows, int64_t columns, float value) {
  Matrix matrix{format, rows, columns};
  visit_format(format, [&]<class Block>(std::type_identity<Block>) {
    const std::span<Block> blocks = allocate<Block>(matrix);
    Block block = blocks.front();  // with all bits set, its codes are equal and so are its group scales
    if constexpr (Block::kClass == CodeClass::kFloat) {
      set_weight(block, value);
    } else {
      set_scale_and_offset(block, value / unscaled_weight(block, 0), 0);
    }
    std::fill(blocks.begin(), blocks.end(), block);
  });
  return matrix;
}

Matrix RandomWeights::float_matrix(std::span<const float> weights, int64_t columns) {
  Matrix matrix{F32::kFormat, std::ssize(weights) / columns, columns};
  const std::span<F32> blocks = allocate<F32>(matrix);
  for (size_t i = 0; i < blocks.size(); ++i) blocks[i].weight = weights[i];
  return matrix;
}

std::vector<float> RandomWeights::vector(int64_t size, float mean, float deviation) {
  std::vector<float> values(size);
  for (float& value : values) value = mean + deviation * unit_noise();
  return values;
}

}  // namespace quern::test
