#include "selftest/random_weights.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "backends/draw.h"
#include "formats/quantize.h"

namespace quern::test {
namespace {

constexpr size_t kGuardBytes = 1024;
constexpr std::byte kNanByte{0xff};  // a run of these is a NaN in every float format

void set_weight(F32& block, float value) { block.weight = value; }
void set_weight(F16& block, float value) { block.weight = to_half(value); }
void set_weight(BF16& block, float value) { block.high_bits = std::bit_cast<uint32_t>(value) >> 16; }

template <class Number>
Number nearest(float value) {
  if constexpr (std::is_same_v<Number, Half>) {
    return to_half(value);
  } else if constexpr (std::is_same_v<Number, Single>) {
    return {std::bit_cast<uint32_t>(value)};
  } else {  // a byte, whose values rise with its bits
    const auto at = [](int bits) { return Number{static_cast<uint8_t>(bits)}; };
    int low = 1, high = at(0x7f).value() > 0 ? 0xff : 0x7e;
    while (low < high) {
      const int middle = (low + high) / 2;
      if (at(middle).value() + at(middle + 1).value() < 2 * std::abs(value)) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return at(low);
  }
}

// Sets what read(block, group) gives. Its bits are found by probing, so that a new format needs no code here.
template <class Block, class Read>
void set_field(Block& block, int group, Read read, float value) {
  using Number = decltype(read(block, 0));
  const auto flip = [](Block& flipped, size_t bit) { reinterpret_cast<uint8_t*>(&flipped)[bit / 8] ^= 1 << bit % 8; };
  static const auto places = [&] {
    std::array<std::array<size_t, 8 * sizeof(Number)>, Block::kBlockWeights / kScaleWeights<Block>> found{};
    for (size_t i = 0; i < found.size(); ++i) {
      for (size_t bit = 0; bit < 8 * sizeof(Block); ++bit) {
        Block probe{};
        flip(probe, bit);
        const uint32_t changed = read(probe, i).bits ^ read(Block{}, i).bits;
        if (changed != 0) found[i][std::countr_zero(changed)] = bit;
      }
    }
    return found;
  }();
  for (uint32_t wrong = read(block, group).bits ^ nearest<Number>(value).bits; wrong != 0; wrong &= wrong - 1) {
    flip(block, places[group][std::countr_zero(wrong)]);
  }
}

// scale() is called for each of the block's float scales.
template <class Block, class Scale>
void set_scales_and_offset(Block& block, Scale scale, float offset_ratio) {
  for (int group = 0; group < Block::kBlockWeights / kScaleWeights<Block>; ++group) {
    const float value = scale();
    set_field(
        block, group, [](const Block& probe, int i) { return scale_of(probe, i); }, value);
    if constexpr (Block::kHasOffset)
      set_field(
          block, group, [](const Block& probe, int) { return probe.offset(); }, value * offset_ratio);
  }
}

// Weight i at a scale of 1 and with no offset.
template <class Block>
float unscaled_weight(const Block& block, int i) {
  return Block::kUnit * static_cast<float>(block.group_scale(i / Block::kGroupWeights) *
                                           (level_of<Block>(code_of(block, i)) - Block::kCodeBias));
}

// Of the blocks that are one byte repeated, the one that its scale brings nearest to being all `value`.
template <class Block>
Block constant_block(float value) {
  Block best{};
  float least_error = INFINITY;
  for (int byte = 0xff; byte >= 0; --byte) {
    Block block{};
    std::memset(static_cast<void*>(&block), byte, sizeof block);
    if (unscaled_weight(block, 0) == 0) continue;
    set_scales_and_offset(
        block, [&] { return value / unscaled_weight(block, 0); }, 0);
    float error = 0;
    for (int i = 0; i < Block::kBlockWeights; ++i) error += std::abs(weight_of(block, i) - value);
    if (error < least_error) best = block, least_error = error;
  }
  return best;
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
    const float scale = sign * rms / std::sqrt(squares / Block::kBlockWeights);
    set_scales_and_offset(
        block, [&] { return scale * (1 + unit_noise() / 4); }, offset);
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
    Block block{};
    if constexpr (Block::kClass == CodeClass::kFloat) {
      set_weight(block, value);
    } else {
      block = constant_block<Block>(value);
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
