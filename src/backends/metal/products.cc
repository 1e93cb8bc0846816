#include "backends/metal/products.h"

#include <algorithm>
#include <cstring>

#include "backends/metal/kernels/tile_layout.h"
#include "backends/metal/rows.h"

namespace quern::metal {
namespace {

static_assert(msl::kPanelBytes <= kMaxGroupBytes);

// Blocks on the host go to the GPU in pieces of about this size.
constexpr int64_t kStagedBytes = 32 << 20;

int64_t tiles_in(const Shape& shape) { return shape[0] * shape[1] * divide_up(shape[2], msl::kTileRows); }

// The kernels read F32 rows without gaps. Others are copied, each row once.
ConstTensor with_dense_rows(Encoder& encoder, ConstTensor x) {
  if (x.type == DataType::kF32 && x.strides[3] == 1) return x;
  const Shape full = x.shape;
  for (int i = 0; i < 3; ++i) x.shape.sizes[i] = x.strides[i] == 0 ? 1 : x.shape[i];
  Tensor rows = dense(encoder.temporary<float>(x.shape.elements()), DataType::kF32, x.shape.sizes);
  copy(encoder, x, rows);
  for (int i = 0; i < 3; ++i) rows.strides[i] = x.strides[i] == 0 ? 0 : rows.strides[i];
  rows.shape = full;
  return rows;
}

}  // namespace

Routing::Routing(Encoder& encoder, const ConstTensor& ids, int64_t experts, Form form, Scratch& memory)
    : form(form), ids(encoder.view(ids)) {
  if (form == Form::kVectors) return;
  const int64_t pairs = ids.shape.elements();
  batch_count = pairs / msl::kBatchPairs + experts + 1;
  const int64_t order_bytes = pairs * sizeof(int64_t), batches_bytes = batch_count * sizeof(msl::ExpertBatch);
  const std::byte* data = memory.reserve(encoder.gpu(), order_bytes + batches_bytes);
  order = encoder.address(data, order_bytes);
  batches = encoder.address(data + order_bytes, batches_bytes);
  encoder.dispatch({"sort_pairs"}, msl::SortArguments{this->ids, order, batches, ids.shape[3], pairs, experts},
                   simdgroup_grid(experts + 1));
}

Tiles::Tiles(Gpu& gpu, const Blocks& blocks, bool are_on_gpu, void* queue)
    : format_(&format_info(blocks.format)), shape_(blocks.shape) {
  visit_format(blocks.format, [&]<class Block>(std::type_identity<Block>) {
    tile_bytes_ = msl::tile_bytes<Block>(divide_up(shape_[3], msl::kSliceColumns));
  });
  bytes_ = tiles_in(shape_) * tile_bytes_;
  memory_ = gpu.allocate(bytes_);
  if (bytes_ == 0) return;
  Encoder encoder(gpu, queue);
  are_on_gpu ? pack(encoder, blocks, 0) : pack_from_host(encoder, blocks);
  encoder.submit();
  encoder.wait();
}

void Tiles::pack(Encoder& encoder, const Blocks& blocks, int64_t first_tile) const {
  const int64_t tiles = tiles_in(blocks.shape);
  msl::PackArguments arguments{encoder.view(blocks),
                               encoder.address(memory_.get() + first_tile * tile_bytes_, tiles * tile_bytes_)};
  std::ranges::copy(blocks.shape.sizes, arguments.shape);
  encoder.dispatch({"pack", format_->name}, arguments,
                   thread_grid(tiles * msl::kTileRows * divide_up(shape_[3], msl::kSliceColumns)));
}

void Tiles::pack_from_host(Encoder& encoder, const Blocks& blocks) const {
  const auto row_bytes = static_cast<int64_t>(format_->bytes(shape_[3]));
  const int64_t rows = shape_[2], matrices = shape_[0] * shape_[1], block_bytes = format_->block_bytes;
  const int64_t piece_rows = std::min(rows, divide_up(kStagedBytes, row_bytes * msl::kTileRows) * msl::kTileRows);
  const int64_t piece_matrices = std::clamp<int64_t>(kStagedBytes / (rows * row_bytes), 1, matrices);
  const std::shared_ptr staged = encoder.gpu().allocate(piece_matrices * piece_rows * row_bytes);
  const auto stage_row = [&](std::byte* to, int64_t matrix, int64_t row) {
    const auto* from = static_cast<const std::byte*>(blocks.data) + matrix / shape_[1] * blocks.strides[0] +
                       matrix % shape_[1] * blocks.strides[1] + row * blocks.strides[2];
    const int64_t run = blocks.strides[3] == block_bytes ? row_bytes : block_bytes;
    for (int64_t i = 0; i * run < row_bytes; ++i) std::memcpy(to + i * run, from + i * blocks.strides[3], run);
  };

  for (int64_t matrix = 0; matrix < matrices; matrix += piece_matrices) {
    for (int64_t row = 0; row < rows; row += piece_rows) {
      encoder.submit();
      encoder.wait();
      const Shape piece{1, std::min(piece_matrices, matrices - matrix), std::min(piece_rows, rows - row), shape_[3]};
      for (int64_t i = 0; i < piece[1] * piece[2]; ++i) {
        stage_row(staged.get() + i * row_bytes, matrix + i / piece[2], row + i % piece[2]);
      }
      pack(encoder, {staged.get(), blocks.format, piece},
           matrix * divide_up(rows, msl::kTileRows) + row / msl::kTileRows);
    }
  }
}

msl::ProductArguments Tiles::arguments_for(Encoder& encoder, const ConstTensor& x, const MatmulOptions& options,
                                           const Tensor& out) const {
  return {.tiles = encoder.address(memory_.get(), bytes_),
          .x = encoder.view(with_dense_rows(encoder, x)),
          .out = encoder.view(out),
          .bias = encoder.view(options.bias),
          .shape = {shape_[0], shape_[1], shape_[2], shape_[3]},
          .sharing = {x.shape[0], x.shape[1], x.shape[2]},
          .pairs = x.shape[0] * x.shape[1] * x.shape[2],
          .accumulates = options.accumulate};
}

void Tiles::dispatch(Encoder& encoder, const msl::ProductArguments& arguments, Form form, int64_t batches) const {
  if (form == Form::kMatrices) {
    return encoder.dispatch({"matrix_matrix", format_->name}, arguments,
                            {batches * divide_up(shape_[2], msl::kPanelRows), msl::kPanelThreads, msl::kPanelBytes});
  }
  const Grid rows = simdgroup_grid(divide_up(shape_[2], msl::kSimdgroupTiles * msl::kTileRows));
  encoder.dispatch({"matrix_vector", format_->name}, arguments,
                   {rows.groups * arguments.pairs, rows.threads, msl::kLevelTableBytes});
}

void Tiles::multiply(Encoder& encoder, const MatmulCall& call, Form form) const {
  msl::ProductArguments arguments = arguments_for(encoder, call.x, call.options, call.out);
  arguments.sharing[0] /= shape_[0];
  arguments.sharing[1] /= shape_[1];
  const int64_t matrices = shape_[0] * shape_[1];
  dispatch(encoder, arguments, form, matrices * divide_up(arguments.pairs / matrices, msl::kBatchPairs));
}

void Tiles::multiply(Encoder& encoder, const ExpertCall& call, const Routing& routing) const {
  msl::ProductArguments arguments = arguments_for(encoder, call.x, call.options, call.out);
  arguments.ids = routing.ids;
  arguments.order = routing.order;
  arguments.batches = routing.batches;
  dispatch(encoder, arguments, routing.form, routing.batch_count);
}

}  // namespace quern::metal
