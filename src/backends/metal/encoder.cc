#include "backends/metal/encoder.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "quern/error.h"

namespace quern::metal {
namespace {

constexpr int64_t kMaxGridWidth = 32768;
constexpr int64_t kMaxGroups = kMaxGridWidth * 65535;

}  // namespace

Grid thread_grid(int64_t items) {
  const auto threads =
      static_cast<int>(std::clamp<int64_t>(divide_up(items, msl::kLanes) * msl::kLanes, msl::kLanes, msl::kMaxThreads));
  return {divide_up(items, threads), threads};
}

Grid simdgroup_grid(int64_t items, size_t bytes_each) {
  const auto each = static_cast<int>(std::clamp<int64_t>(items, 1, 4));
  return {divide_up(items, each), each * msl::kLanes, each * bytes_each};
}

msl::Address Encoder::address(const void* data, size_t bytes) {
  if (bytes == 0) return {};
  const auto* first = static_cast<const std::byte*>(data);
  std::shared_ptr buffer = gpu_.buffer_with(first, bytes);
  if (!buffer) {
    throw Error(fmt::format("the {} bytes at {} aren't inside memory from quern::metal::allocate", bytes, data));
  }
  const msl::Address address{buffer->address + (first - buffer->data)};
  if (used_.insert(buffer.get()).second) work_.buffers.push_back(std::move(buffer));
  return address;
}

msl::Address Encoder::strided_address(const void* data, const Extents& sizes, const Extents& strides, int64_t unit,
                                      int64_t element_bytes) {
  if (data == nullptr || std::ranges::count(sizes, 0) > 0) return {};
  int64_t before = 0, after = element_bytes;
  for (int i = 0; i < kMaxRank; ++i) (strides[i] < 0 ? before : after) += (sizes[i] - 1) * std::abs(strides[i]) * unit;
  const msl::Address lowest = address(static_cast<const std::byte*>(data) - before, before + after);
  return msl::Address{static_cast<uint64_t>(lowest) + before};
}

msl::View Encoder::view(const ConstTensor& tensor) {
  const int size = size_of(tensor.type);
  const auto [a, b, c, d] = tensor.strides;
  return {strided_address(tensor.data, tensor.shape.sizes, tensor.strides, size, size), {a, b, c, d}, tensor.type};
}

msl::BlockView Encoder::view(const Blocks& blocks) {
  const FormatInfo& info = format_info(blocks.format);
  Extents sizes = blocks.shape.sizes;
  sizes.back() /= info.block_weights;
  const auto [a, b, c, d] = blocks.strides;
  return {strided_address(blocks.data, sizes, blocks.strides, 1, info.block_bytes), {a, b, c, d}};
}

void Encoder::add(Kernel kernel, std::span<const std::byte> arguments, Grid grid) {
  if (grid.groups == 0) return;
  if (grid.groups > kMaxGroups) {
    throw Error(fmt::format("{} needs {} threadgroups, but the most is {}", kernel.name, grid.groups, kMaxGroups));
  }
  const int64_t height = divide_up(grid.groups, kMaxGridWidth);
  // Every kernel declares threadgroup memory, so each gets some.
  const size_t bytes = std::max<int64_t>(divide_up(grid.group_bytes, kGroupBytesStep), 1) * kGroupBytesStep;
  work_.dispatches.push_back({kernel,
                              {arguments.begin(), arguments.end()},
                              static_cast<uint32_t>(grid.groups),
                              static_cast<uint32_t>(divide_up(grid.groups, height)),
                              static_cast<uint32_t>(height),
                              grid.threads,
                              bytes});
}

void Encoder::submit() {
  Work work = std::move(work_);
  clear();
  if (!work.dispatches.empty()) gpu_.submit(std::move(work), queue_);
}

}  // namespace quern::metal
