#include "backends/cuda/decode/weight_schedule.h"

#include <algorithm>
#include <utility>

namespace quern::cuda {
namespace {

// Long queues keep memory busiest, but the workers' inputs wait in them too. So they are only for the part of a matrix
// that can't be in the ring before its inputs have come.
constexpr int kBytesInFlightEarly = 40 << 10;
constexpr int kBytesInFlightLate = 60 << 10;

class BlockSchedule {
 public:
  explicit BlockSchedule(int ring_bytes) : ring_bytes_(ring_bytes) {}

  void add(const Product& product, int blocks, int block, int sweep_tiles) {
    const PackedMatrix matrix = spread_over_experts(product).matrix;
    if (product.is_routed() && product.epilogue != Epilogue::kAccumulate) awaits_route_ = true;
    matrix_start_ = end_;
    const int sweep = blocks * sweep_tiles;
    for (int first_row = block; first_row < matrix.row_tiles; first_row += sweep) {
      for (int first = 0; first < matrix.column_tiles; first += kBandTiles) {
        const int end = std::min(matrix.column_tiles, first + kBandTiles);
        for (int row = first_row; row < std::min(matrix.row_tiles, first_row + sweep); row += blocks) {
          for (int column = first; column < end; column += kChunkTiles) {
            add_tiles(product, row, column, std::min(kChunkTiles, end - column));
          }
        }
      }
    }
  }

  [[nodiscard]] const std::vector<ChunkCopy>& copies() const { return copies_; }

 private:
  void add_tiles(const Product& product, int row, int column, int count) {
    const PackedMatrix& matrix = product.matrix;
    if (!product.is_routed()) return add_chunk(matrix.tile(row, column), count * matrix.part_of(row).tile_bytes);
    const int places = product.routing.places();
    if (product.epilogue == Epilogue::kAccumulate) {
      add_chunk(matrix.tile(row, column / places), count * matrix.parts[0].tile_bytes);
      take_from_experts(count, (kRoutedParts - 1) * kMaxUsedExperts);
    } else {
      const MatrixPart& part = matrix.part_of(row / places);
      add_chunk(matrix.tile(row / places, column), count * part.tile_bytes);
      take_from_experts(1, static_cast<int>(&part - matrix.parts) * kMaxUsedExperts + row % places);
    }
  }

  void take_from_experts(int pieces, int route) {
    ChunkCopy& copy = copies_.back();
    copy.size /= pieces;
    copy.pieces = pieces;
    copy.route = route | (std::exchange(awaits_route_, false) ? ChunkCopy::kAwaitsRoute : 0);
  }

  void add_chunk(const std::byte* from, int bytes) {
    if (end_ % ring_bytes_ + bytes > ring_bytes_) end_ = round_up(end_, ring_bytes_);  // chunks don't wrap
    const auto units = [](int64_t count) { return static_cast<uint16_t>(count / ChunkCopy::kUnit); };
    uint8_t undrained = 0, unfilled = 0;
    const bool is_late = end_ + bytes - matrix_start_ > ring_bytes_;
    int64_t in_flight = bytes;
    for (size_t i = copies_.size(); i-- > 0 && undrained + 1 < kMostChunksInRing; ++undrained) {
      if (end_ + bytes - starts_[i] > ring_bytes_) break;
      in_flight += int64_t{copies_[i].size} * std::max<int>(1, copies_[i].pieces) * ChunkCopy::kUnit;
      // One more chunk is always on its way, however large they are.
      if (unfilled == 0 || in_flight <= (is_late ? kBytesInFlightLate : kBytesInFlightEarly)) ++unfilled;
    }
    copies_.push_back({from, units(end_ % ring_bytes_), units(bytes), undrained, unfilled});
    starts_.push_back(end_);
    end_ += bytes;
  }

  int ring_bytes_;
  std::vector<ChunkCopy> copies_;
  std::vector<int64_t> starts_;  // along the stream, skipped bytes included
  int64_t matrix_start_ = 0, end_ = 0;
  bool awaits_route_ = false;
};

}  // namespace

Product spread_over_experts(Product product) {
  const int places = product.routing.places();
  PackedMatrix& matrix = product.matrix;
  if (product.epilogue == Epilogue::kAccumulate) {
    matrix.column_tiles *= places, product.columns *= places;
  } else {
    matrix.row_tiles *= places;
    for (MatrixPart& part : matrix.parts) part.first_row_tile *= places, part.end_row_tile *= places;
  }
  return product;
}

WeightSchedule schedule_weights(const std::vector<Product>& products, int blocks, int ring_bytes, int sweep_tiles) {
  WeightSchedule schedule{};
  for (int block = 0; block < blocks; ++block) {
    BlockSchedule own(ring_bytes);
    for (const Product& product : products) own.add(product, blocks, block, sweep_tiles);
    if (block == 0) {  // no block has more row tiles
      schedule.stride = round_up(static_cast<int>(own.copies().size()), kWarpSize) + 2 * kWarpSize;
      schedule.copies.resize(static_cast<size_t>(blocks) * schedule.stride);
    }
    std::ranges::copy(own.copies(), &schedule.copies[static_cast<size_t>(block) * schedule.stride]);
  }
  return schedule;
}

}  // namespace quern::cuda
