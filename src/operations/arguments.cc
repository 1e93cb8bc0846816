#include "operations/arguments.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "quern/error.h"

namespace quern {
namespace {

// A dimension of size 1 may come with any stride. Backends see 0 there, or `unit` in the last.
Extents lifted_strides(const Shape& shape, const Extents& strides, int64_t unit) {
  Extents result{0, 0, 0, unit};
  for (int i = 0; i < shape.rank; ++i) {
    if (shape[i] > 1) result[kMaxRank - shape.rank + i] = strides[i];
  }
  return result;
}

bool is_same_view(const ConstTensor& a, const Tensor& b) {
  return a.data == b.data && a.type == b.type && a.shape == b.shape && a.strides == b.strides;
}

}  // namespace

const char* name_of(DataType type) {
  constexpr std::array kNames{"F32", "F16", "BF16", "F64", "I16", "I32", "I64"};
  const auto index = static_cast<size_t>(type);
  return index < kNames.size() ? kNames[index] : "of an unknown type";
}

std::string to_string(const Shape& shape) {
  return fmt::format("[{}]", fmt::join(shape.sizes.begin(), shape.sizes.begin() + shape.rank, ", "));
}

Shape lifted(const Shape& shape) {
  Shape result;
  result.rank = kMaxRank;
  result.sizes.fill(1);
  std::copy_n(shape.sizes.begin(), shape.rank, result.sizes.end() - shape.rank);
  return result;
}

Shape without_last(Shape shape) {
  shape.sizes[--shape.rank] = 0;
  return shape;
}

Shape with_last(Shape shape, int64_t size) {
  shape.sizes[shape.rank++] = size;
  return shape;
}

int64_t index_at(const ConstTensor& indexes, int64_t a, int64_t b, int64_t row, int64_t column) {
  const Extents& strides = indexes.strides;
  const int64_t offset = a * strides[0] + b * strides[1] + row * strides[2] + column * strides[3];
  if (indexes.type == DataType::kI32) return static_cast<const int32_t*>(indexes.data)[offset];
  return static_cast<const int64_t*>(indexes.data)[offset];
}

Tensor Arguments::output(const char* name, const Tensor& tensor, Holds holds) {
  const ConstTensor view = checked(name, tensor, holds);
  const Footprint footprint = footprint_of(name, view);
  if (footprint.overlaps_itself()) {
    refuse("{} overlaps itself, with the shape {} and the strides [{}]", name, to_string(tensor.shape),
           fmt::to_string(fmt::join(tensor.strides.begin(), tensor.strides.begin() + tensor.shape.rank, ", ")));
  }
  require_apart(name, footprint);
  outputs_.at(output_count_++) = {name, footprint};
  return {tensor.data, view.type, view.shape, view.device, view.strides};
}

ConstTensor Arguments::input(const char* name, const ConstTensor& tensor, Holds holds, const Tensor* twin) const {
  const ConstTensor view = checked(name, tensor, holds);
  if (twin == nullptr || !is_same_view(view, *twin)) require_apart(name, footprint_of(name, view));
  return view;
}

Blocks Arguments::input(const char* name, const Blocks& blocks) const {
  require_valid(name, blocks.shape, blocks.device);
  require_rank(name, blocks.shape, 1);
  const auto formats = all_formats();
  const auto info = std::ranges::find(formats, blocks.format, &FormatInfo::format);
  if (info == formats.end()) refuse("{} has the unknown format {}", name, static_cast<uint32_t>(blocks.format));
  const int64_t columns = blocks.shape[blocks.shape.rank - 1];
  if (columns % info->block_weights != 0) {
    refuse("{} has {} columns, but a block of {} holds {}", name, columns, info->name, info->block_weights);
  }
  require_address(name, blocks.data, blocks.shape, info->alignment);

  const Shape in_blocks = with_last(without_last(blocks.shape), columns / info->block_weights);
  const Extents strides = lifted_strides(in_blocks, blocks.strides, info->block_bytes);
  for (const int64_t stride : strides) {
    if (stride % info->alignment != 0) {
      refuse("{} has a stride of {} bytes, but {} is aligned to {}", name, stride, info->name, info->alignment);
    }
  }
  const auto footprint = Footprint::of(blocks.data, info->block_bytes, lifted(in_blocks).sizes, strides, 1);
  require_apart(name, within_limit(name, footprint));
  return {blocks.data, blocks.format, lifted(blocks.shape), blocks.device, strides};
}

ConstTensor Arguments::shaped(const char* name, const ConstTensor& tensor, const Shape& shape, Holds holds) const {
  const ConstTensor view = input(name, tensor, holds);
  require_shape(name, tensor.shape, shape);
  return view;
}

ConstTensor Arguments::broadcast(const char* name, const ConstTensor& tensor, const Shape& shape, Holds holds,
                                 const Tensor* twin) const {
  ConstTensor view = input(name, tensor, holds, twin);
  const Shape full = lifted(shape);
  for (int i = 0; i < kMaxRank; ++i) {
    if (tensor.shape.rank > shape.rank || (view.shape[i] != full[i] && view.shape[i] != 1)) {
      refuse("{} has the shape {}, which doesn't broadcast to {}", name, to_string(tensor.shape), to_string(shape));
    }
    if (view.shape[i] != full[i]) view.strides[i] = 0;
  }
  view.shape = full;
  return view;
}

void Arguments::require_rank(const char* name, const Shape& shape, int least, int most) const {
  if (shape.rank >= least && shape.rank <= most) return;
  const std::string wanted = least == most ? fmt::to_string(least) : fmt::format("{} to {}", least, most);
  refuse("{} has the shape {}, but its rank must be {}", name, to_string(shape), wanted);
}

void Arguments::require_shape(const char* name, const Shape& shape, const Shape& wanted) const {
  if (shape.rank != wanted.rank || lifted(shape) != lifted(wanted)) {
    refuse("{} has the shape {}, but must be {}", name, to_string(shape), to_string(wanted));
  }
}

void Arguments::require_within(const char* name, int64_t value, int64_t least, int64_t most) const {
  if (value < least || value > most) refuse("{} is {}, but must be from {} to {}", name, value, least, most);
}

void Arguments::require_finite(const char* name, float value) const {
  if (!std::isfinite(value)) refuse("{} is {}, but must be finite", name, value);
}

void Arguments::require_not_negative(const char* name, float value) const {
  require_finite(name, value);
  if (value < 0) refuse("{} is {}, but must not be negative", name, value);
}

void Arguments::require_positive(const char* name, float value) const {
  require_finite(name, value);
  if (value <= 0) refuse("{} is {}, but must be positive", name, value);
}

void Arguments::require_ids(const ConstTensor& ids, int64_t count, const char* things) const {
  if (count == 0) refuse("there are ids, but no {}", things);
  if (!is_on_host()) return;
  for (int64_t b = 0; b < ids.shape[1]; ++b) {
    for (int64_t row = 0; row < ids.shape[2]; ++row) {
      for (int64_t column = 0; column < ids.shape[3]; ++column) {
        const int64_t id = index_at(ids, 0, b, row, column);
        if (id < 0 || id >= count) refuse("an id is {}, but there are {} {}", id, count, things);
      }
    }
  }
}

void Arguments::throw_error(fmt::string_view problem, fmt::format_args values) const {
  throw Error(fmt::format("{}: {}", operation_, fmt::vformat(problem, values)));
}

// A shape's fields are public, so its constructor may not have seen them.
void Arguments::require_valid(const char* name, const Shape& shape, Device device) const {
  if (shape.rank < 0 || shape.rank > kMaxRank) refuse("{} has rank {}, but the most is {}", name, shape.rank, kMaxRank);
  try {
    static_cast<void>(Shape(std::span(shape.sizes).first(shape.rank)));
  } catch (const Error& error) {
    refuse("{}: {}", name, error.what());
  }
  if (device != device_) refuse("{} is on {}, but the call is on {}", name, to_string(device), to_string(device_));
}

void Arguments::require_type(const char* name, DataType type, Holds holds) const {
  if (holds == Holds::kIndexes) {
    if (type != DataType::kI32 && type != DataType::kI64)
      refuse("{} is {}, but must be I32 or I64", name, name_of(type));
  } else if (type == DataType::kF64) {
    if (device_.kind != DeviceKind::kReference) refuse("{} is F64, which only the reference device takes", name);
  } else if (type != DataType::kF32 && type != DataType::kF16 && type != DataType::kBF16) {
    if (holds == Holds::kNumbers || !is_integer(type))
      refuse("{} is {}, but must be F32, F16 or BF16", name, name_of(type));
  }
}

void Arguments::require_address(const char* name, const void* data, const Shape& shape, int alignment) const {
  if (shape.elements() == 0) return;
  if (data == nullptr) refuse("{} has the shape {}, but no data", name, to_string(shape));
  if (reinterpret_cast<uintptr_t>(data) % alignment != 0) {
    refuse("{} is at {}, which isn't aligned to {} bytes", name, data, alignment);
  }
}

void Arguments::require_apart(const char* name, const Footprint& footprint) const {
  for (const Output& output : std::span(outputs_).first(output_count_)) {
    if (output.footprint.overlaps(footprint)) refuse("{} overlaps {}", output.name, name);
  }
}

ConstTensor Arguments::checked(const char* name, const ConstTensor& tensor, Holds holds) const {
  require_valid(name, tensor.shape, tensor.device);
  require_type(name, tensor.type, holds);
  require_address(name, tensor.data, tensor.shape, size_of(tensor.type));
  return {tensor.data, tensor.type, lifted(tensor.shape), device_, lifted_strides(tensor.shape, tensor.strides, 1)};
}

Footprint Arguments::within_limit(const char* name, const std::optional<Footprint>& footprint) const {
  if (!footprint) refuse("the strides of {} span more than 2^56 bytes", name);
  return *footprint;
}

Footprint Arguments::footprint_of(const char* name, const ConstTensor& tensor) const {
  const int unit = size_of(tensor.type);
  return within_limit(name, Footprint::of(tensor.data, unit, tensor.shape.sizes, tensor.strides, unit));
}

}  // namespace quern
