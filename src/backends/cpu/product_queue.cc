#include "backends/cpu/product_queue.h"

#include <algorithm>
#include <array>
#include <functional>

#include "backends/cpu/convert.h"

namespace quern::cpu {
namespace {

constexpr int kLast = kMaxRank - 1;
constexpr size_t kQueueBytes = size_t{4} << 20;

// A core multiplies and adds about eight times for each byte that it could copy.
int64_t work_of(const PackedMatrix& matrix, int64_t rows, int64_t matrices) {
  const auto panels = static_cast<double>(matrix.panels());
  const double sums = static_cast<double>(rows) * panels * matrix.panel_rows();
  const double weight_bytes =
      static_cast<double>(matrices) * panels * static_cast<double>(kPanelTiles * matrix.tile_bytes);
  return static_cast<int64_t>(
      std::min(sums * (4 + static_cast<double>(matrix.source.columns) / 8) + weight_bytes, 1e18));
}

}  // namespace

ProductQueue::ProductQueue(const PackedMatrix& first, const ConstTensor& x, const MatmulOptions& options,
                           const Tensor& out, int64_t rows, int64_t matrices, Stream stream)
    : first_(first),
      x_(x),
      options_(options),
      out_(out),
      pool_(stream, work_of(first, rows, matrices)),
      group_rows_(tokens_for_each_task(rows, first.panels(), *pool_)),
      memory_(memory_of_this_thread()) {
  memory_.entries.clear();
  memory_.groups.clear();
}

ProductQueue::Memory& ProductQueue::memory_of_this_thread() {
  thread_local Memory memory;
  return memory;
}

void ProductQueue::add(const Row& row) {
  auto& [entries, groups, inputs] = memory_;
  if (entries.empty() || entries.back().row.matrix != row.matrix || groups.back().size == group_rows_) {
    if (entries.size() * (sizeof(Entry) + first_.input_bytes()) >= kQueueBytes) run();
    groups.push_back({entries.size(), 0});
  }
  ++groups.back().size;
  entries.push_back({row, groups.size() - 1});
}

void ProductQueue::run() {
  memory_.inputs.reserve<std::byte>(memory_.entries.size() * first_.input_bytes());
  pool_->for_each(std::ssize(memory_.entries), [&](int64_t index, int /*thread*/) { encode(index); });
  const int64_t panels = first_.panels();
  pool_->for_each(std::ssize(memory_.groups) * panels,
                  [&](int64_t task, int /*thread*/) { multiply(memory_.groups[task / panels], task % panels); });
  memory_.entries.clear();
  memory_.groups.clear();
}

Strided<std::byte> ProductQueue::inputs_of(const Group& group) const {
  return first_.inputs_at(memory_.inputs.data<std::byte>() + group.first * first_.input_bytes(), group.size);
}

void ProductQueue::encode(size_t index) const {
  const Entry& entry = memory_.entries[index];
  const Group& group = memory_.groups[entry.group];
  const int64_t columns = first_.source.columns, stride = x_.strides[kLast];
  std::array<float, kChunkColumns> floats;
  for (int64_t column = 0; column < columns; column += kChunkColumns) {
    const auto values = std::span(floats).first(std::min<int64_t>(columns - column, kChunkColumns));
    read_floats(x_, entry.row.input + column * stride, stride, values);
    first_.kernels.coding.encode(
        values, first_.from_token(inputs_of(group), index - group.first).from(column / kChunkColumns, 0));
  }
}

void ProductQueue::multiply(const Group& group, int64_t panel) const {
  thread_local Buffer sums_memory;
  const auto entries = std::span(memory_.entries).subspan(group.first, group.size);
  const Row& leader = entries.front().row;
  const int64_t first_row = panel * first_.panel_rows();
  std::array<float, kPanelTiles * kMaxLanes> floats;
  const auto values = std::span(floats).first(std::min<int64_t>(first_.source.rows - first_row, first_.panel_rows()));
  if (options_.bias) {
    const int64_t stride = options_.bias->strides[kLast];
    read_floats(*options_.bias, leader.bias + first_row * stride, stride, values);
  }
  const std::span sums =
      first_.multiply(leader.matrix * first_.panels() + panel, values.first(options_.bias ? values.size() : 0),
                      inputs_of(group), group.size, sums_memory);
  const int64_t stride = out_.strides[kLast];
  for (size_t token = 0; token < entries.size(); ++token) {
    const std::span results = sums.subspan(token * first_.panel_rows(), values.size());
    const int64_t offset = entries[token].row.output + first_row * stride;
    if (options_.accumulate) {
      read_floats(out_, offset, stride, values);
      std::transform(values.begin(), values.end(), results.begin(), results.begin(), std::plus());
    }
    write_floats(results, out_, offset, stride);
  }
}

}  // namespace quern::cpu
