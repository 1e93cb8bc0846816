#include "backends/cpu/page_writer.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "formats/quantize.h"

namespace quern::cpu {
namespace {

constexpr size_t kBlockWeights = Q8_0::kBlockWeights;

// A short block is padded with zeros. One that Q8_0 can't hold is NaN.
Q8_0 quantized(std::span<const float> values) {
  constexpr float kLargest = 127 * 65504;
  std::array<float, kBlockWeights> padded{};
  std::ranges::copy(values, padded.begin());
  if (std::ranges::count_if(padded, [](float value) { return std::abs(value) <= kLargest; }) < std::ssize(padded)) {
    return {.d = to_half(NAN)};
  }
  Q8_0 block{};
  quantize(padded, {&block, 1});
  return block;
}

// Writes `width` codes, `stride` apart.
void write_blocks(std::span<const float> row, size_t width, std::byte* codes, size_t stride, Half* scales) {
  for (size_t first = 0; first < row.size(); first += kBlockWeights, scales += kPageTokens) {
    const Q8_0 block = quantized(row.subspan(first, std::min(row.size() - first, kBlockWeights)));
    for (size_t i = 0; i < std::min(width - first, kBlockWeights); ++i) {
      codes[(first + i) * stride] = static_cast<std::byte>(block.values[i]);
    }
    *scales = block.d;
  }
}

}  // namespace

void PageWriter::write(HeadPage layout, std::byte* page, int position, std::span<const float> key,
                       std::span<const float> value) {
  const size_t slot = position % kPageTokens, stride = layout.value_stride();
  const auto halves_at = [&](size_t start) { return reinterpret_cast<Half*>(page + start); };
  if (layout.type == CacheType::kQ8_0) {
    write_blocks(key, key.size(), page + slot, kPageTokens, halves_at(layout.key_scales_start()) + slot);
    write_blocks(value, stride, page + layout.values_start() + slot * stride, 1,
                 halves_at(layout.value_scales_start()) + slot);
    return;
  }
  halves_.resize(stride);
  kernels_->to_halves(key, halves_.data());
  for (size_t i = 0; i < key.size(); ++i) halves_at(0)[i * kPageTokens + slot] = halves_[i];
  kernels_->to_halves(value, halves_at(layout.values_start()) + slot * stride);
}

}  // namespace quern::cpu
