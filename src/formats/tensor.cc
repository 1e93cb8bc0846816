#include "quern/tensor.h"

#include <fmt/format.h>

#include <algorithm>

#include "quern/error.h"

namespace quern {
namespace {

// Low enough that no count of bytes can wrap.
constexpr int64_t kMaxElements = int64_t{1} << 56;

Extents strides_of(int rank, const Extents& sizes, int64_t last_stride) {
  Extents strides{};
  for (int i = rank - 1; i >= 0; --i) {
    strides[i] = last_stride;
    last_stride *= std::max<int64_t>(sizes[i], 1);
  }
  return strides;
}

}  // namespace

Shape::Shape(std::span<const int64_t> list) : rank(static_cast<int>(list.size())) {
  const auto refuse = [&](std::string_view problem) {
    throw Error(fmt::format("the shape [{}] has {}", fmt::join(list, ", "), problem));
  };
  if (list.size() > kMaxRank) refuse("more than 4 dimensions");
  int64_t room = kMaxElements;
  for (const int64_t size : list) {
    if (size < 0) refuse("a negative size");
    if (size > room) refuse("more than 2^56 elements");
    room /= std::max<int64_t>(size, 1);
  }
  std::ranges::copy(list, sizes.begin());
}

int64_t Shape::elements() const {
  int64_t count = 1;
  for (int i = 0; i < rank; ++i) count *= sizes[i];
  return count;
}

Extents Shape::dense_strides() const { return strides_of(rank, sizes, 1); }

Extents Blocks::dense_strides() const {
  const FormatInfo& info = format_info(format);
  Extents blocks = shape.sizes;
  if (shape.rank > 0) blocks[shape.rank - 1] /= info.block_weights;
  return strides_of(shape.rank, blocks, info.block_bytes);
}

}  // namespace quern
