#include "selftest/operations/product_tolerance.h"

#include <algorithm>
#include <cmath>

#include "backends/reference/operations.h"

namespace quern::test {
namespace {

// The CPU rounds inputs in groups of at most this many.
constexpr size_t kGroup = 32;

struct Sizes {
  double peak = 0, squares = 0;
  bool is_ternary = true;  // all are 0, the peak or its negative, which rounding to 8 bits keeps
};

template <class Number, class Visit>
void for_each_group(std::span<const Number> numbers, size_t columns, Visit visit) {
  for (size_t row = 0; row < numbers.size(); row += columns) {
    for (size_t start = 0; start < columns; start += kGroup) {
      const auto group = numbers.subspan(row + start, std::min(kGroup, columns - start));
      Sizes sizes;
      for (const double number : group) {
        sizes.peak = std::max(sizes.peak, std::abs(number));
        sizes.squares += number * number;
      }
      for (const double number : group) sizes.is_ternary &= number == 0 || std::abs(number) == sizes.peak;
      visit(sizes);
    }
  }
}

}  // namespace

ProductNoise::ProductNoise(Device device, const Blocks& weights, std::span<const double> inputs) {
  const size_t columns = columns_of(weights.shape);
  row_factors_ = static_cast<int64_t>(2 * ((columns + kGroup - 1) / kGroup));

  // Relative to a group's largest weight times an input. Sums are in F32, of terms that an offset may make larger.
  double variance = kUnitError * kUnitError * static_cast<double>(256 + columns);
  // CUDA rounds the input, the weight, and before that the weight's scale, to F16.
  if (device.kind == DeviceKind::kCuda) variance += 3 * kHalfNoise * kHalfNoise;
  std::vector<float> values(weights.shape.elements());
  dequantize(weights.format, static_cast<const std::byte*>(weights.data), values);
  for_each_group<float>(values, columns, [&](const Sizes& sizes) {
    weight_factors_.insert(weight_factors_.end(), {variance * sizes.peak * sizes.peak, sizes.squares});
  });

  // The CPU rounds the inputs of quantized weights to steps of their group's peak / 127.
  const bool takes_bytes = device.kind == DeviceKind::kCpu && format_info(weights.format).block_weights > 1;
  for_each_group(inputs, columns, [&](const Sizes& sizes) {
    const double step = takes_bytes && !sizes.is_ternary ? sizes.peak / 127 : 0;
    input_factors_.insert(input_factors_.end(), {sizes.squares, step * step / 12});
  });
}

double ProductNoise::deviation(int64_t weight_row, int64_t input_row) const {
  return std::sqrt(reference::dot(std::span(weight_factors_).subspan(weight_row * row_factors_, row_factors_),
                                  std::span(input_factors_).subspan(input_row * row_factors_, row_factors_)));
}

}  // namespace quern::test
