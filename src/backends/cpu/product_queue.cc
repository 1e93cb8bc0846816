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
      memory_(memory_of_this_thread()) {
  memory_.rows.clear();
  memory_.groups.start(rows, first.panels(), *pool_);
}

ProductQueue::Memory& ProductQueue::memory_of_this_thread() {
  thread_local Memory memory;
  return memory;
}

void ProductQueue::add(const Row& row) {
  const bool is_full = memory_.rows.size() * (sizeof(Row) + first_.input_bytes()) >= kQueueBytes;
  if (is_full && !memory_.groups.would_join(row.matrix)) run();
  memory_.groups.add(row.matrix);
  memory_.rows.push_back(row);
}

void ProductQueue::run() {
  RowGroups& groups = memory_.groups;
  const RowGroups::Inputs inputs = groups.reserve_inputs(first_, memory_.inputs);
  pool_->for_each(std::ssize(memory_.rows),
                  [&](int64_t row, int /*thread*/) { encode(memory_.rows[row], groups.input_of(row, inputs)); });
  groups.for_each_panel(first_.panels(), *pool_, [&](const RowGroups::Group& group, int64_t panel, int /*thread*/) {
    multiply(group, panel, inputs.of(group));
  });
  memory_.rows.clear();
  groups.clear();
}

void ProductQueue::encode(const Row& row, Strided<std::byte> chunks) const {
  const int64_t columns = first_.source.columns, stride = x_.strides[kLast];
  std::array<float, kChunkColumns> floats;
  for (int64_t column = 0; column < columns; column += kChunkColumns) {
    const auto values = std::span(floats).first(std::min<int64_t>(columns - column, kChunkColumns));
    read_floats(x_, row.input + column * stride, stride, values);
    first_.kernels.coding.encode(values, chunks.from(column / kChunkColumns, 0));
  }
}

void ProductQueue::multiply(const RowGroups::Group& group, int64_t panel, Strided<std::byte> inputs) const {
  thread_local Buffer sums_memory;
  const auto rows = std::span(memory_.rows).subspan(group.first, group.size);
  const Row& leader = rows.front();
  const int64_t first_row = panel * first_.panel_rows();
  std::array<float, kPanelTiles * kMaxLanes> floats;
  const auto values = std::span(floats).first(std::min<int64_t>(first_.source.rows - first_row, first_.panel_rows()));
  if (options_.bias) {
    const int64_t stride = options_.bias->strides[kLast];
    read_floats(*options_.bias, leader.bias + first_row * stride, stride, values);
  }
  const std::span sums =
      first_.multiply(leader.matrix * first_.panels() + panel, values.first(options_.bias ? values.size() : 0), inputs,
                      group.size, sums_memory);
  const int64_t stride = out_.strides[kLast];
  for (size_t token = 0; token < rows.size(); ++token) {
    const std::span results = sums.subspan(token * first_.panel_rows(), values.size());
    const int64_t offset = rows[token].output + first_row * stride;
    if (options_.accumulate) {
      read_floats(out_, offset, stride, values);
      std::transform(values.begin(), values.end(), results.begin(), results.begin(), std::plus());
    }
    write_floats(results, out_, offset, stride);
  }
}

}  // namespace quern::cpu
