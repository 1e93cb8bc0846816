#include "backends/reference/elements.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "formats/formats.h"
#include "formats/quantize.h"

namespace quern::reference {
namespace {

template <class T>
T read(const std::byte* element) {
  T value{};
  std::memcpy(&value, element, sizeof value);
  return value;
}

template <class T>
void write(std::byte* element, T value) {
  std::memcpy(element, &value, sizeof value);
}

// To a type with so many bits after the point, whose normal numbers run from `least` to `most`. Going through a float
// would round twice.
double rounded(double value, int fraction_bits, double least, double most) {
  const auto power_of_two = std::bit_cast<double>(std::bit_cast<uint64_t>(value) & 0x7ff0000000000000);
  const double shift = std::clamp(power_of_two, least, 0x1p128) * static_cast<double>(1ULL << (52 - fraction_bits));
  const double magnitude = (std::abs(value) + shift) - shift;
  return std::copysign(magnitude > most ? INFINITY : magnitude, value);
}

}  // namespace

double rounded(DataType type, double value) {
  if (type == DataType::kF32) return rounded(value, 23, 0x1p-126, 0x1.fffffep127);
  if (type == DataType::kF16) return rounded(value, 10, 0x1p-14, 65504);
  if (type == DataType::kBF16) return rounded(value, 7, 0x1p-126, 0x1.fep127);
  return value;
}

double load(DataType type, const std::byte* element) {
  switch (type) {
    case DataType::kF32:
      return read<float>(element);
    case DataType::kF16:
      return read<Half>(element).value();
    case DataType::kBF16:
      return read<BF16>(element).value();
    case DataType::kI16:
      return read<int16_t>(element);
    case DataType::kI32:
      return read<int32_t>(element);
    case DataType::kI64:
      return static_cast<double>(read<int64_t>(element));
    default:
      return read<double>(element);
  }
}

void store(DataType type, std::byte* element, double value) {
  const auto narrow = [&] { return static_cast<float>(rounded(type, value)); };
  switch (type) {
    case DataType::kF32:
      return write(element, narrow());
    case DataType::kF16:
      return write(element, to_half(narrow()));
    case DataType::kBF16:
      return write(element, static_cast<uint16_t>(std::bit_cast<uint32_t>(narrow()) >> 16));
    case DataType::kI16:
      return write(element, static_cast<int16_t>(value));
    case DataType::kI32:
      return write(element, static_cast<int32_t>(value));
    case DataType::kI64:
      return write(element, static_cast<int64_t>(value));
    default:
      return write(element, value);
  }
}

double load(const ConstTensor& tensor, const Extents& index) {
  const auto* data = static_cast<const std::byte*>(tensor.data);
  return load(tensor.type, data + offset_of(index, tensor.strides) * size_of(tensor.type));
}

Vector load_row(const ConstTensor& tensor, const Extents& row) {
  Vector values(tensor.shape[3]);
  for (Extents index = row; index[3] < tensor.shape[3]; ++index[3]) values[index[3]] = load(tensor, index);
  return values;
}

Vector load_row(const Blocks& blocks, const Extents& row) {
  std::vector<std::byte> bytes(format_info(blocks.format).bytes(blocks.shape[3]));
  gather_row(blocks, row, bytes.data());
  std::vector<float> weights(blocks.shape[3]);
  dequantize(blocks.format, bytes.data(), weights);
  return {weights.begin(), weights.end()};
}

void store_row(const Tensor& tensor, const Extents& row, std::span<const double> values) {
  auto* data = static_cast<std::byte*>(tensor.data);
  for (Extents index = row; index[3] < tensor.shape[3]; ++index[3]) {
    store(tensor.type, data + offset_of(index, tensor.strides) * size_of(tensor.type), values[index[3]]);
  }
}

void gather_row(const Blocks& blocks, const Extents& row, std::byte* out) {
  const FormatInfo& info = format_info(blocks.format);
  const int64_t count = blocks.shape[3] / info.block_weights;
  for (Extents index = row; index[3] < count; ++index[3], out += info.block_bytes) {
    std::memcpy(out, static_cast<const std::byte*>(blocks.data) + offset_of(index, blocks.strides), info.block_bytes);
  }
}

}  // namespace quern::reference
