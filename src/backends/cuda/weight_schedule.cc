#include "backends/cuda/weight_schedule.h"

#include <algorithm>

namespace quern::cuda {
namespace {

// Long queues keep memory busiest, but the workers' inputs wait in them too. So they are only for the part of a matrix
// that can't be in the ring before its inputs have come.
constexpr int kBytesInFlightEarly = 40 << 10;
constexpr int kBytesInFlightLate = 60 << 10;

class BlockSchedule {
 public:
  explicit BlockSchedule(int ring_bytes) : ring_bytes_(ring_bytes) {}

  void add(const PackedMatrix& matrix, Traversal traversal, int block) {
    matrix_start_ = end_;
    const int sweep = traversal.blocks << traversal.sweep_bits, band = std::min(kBandTiles, traversal.fetch_tiles);
    for (int first_row = block; first_row < matrix.row_tiles; first_row += sweep) {
      for (int first = 0; first < matrix.column_tiles; first += band) {
        const int end = std::min(matrix.column_tiles, first + band);
        for (int row = first_row; row < std::min(matrix.row_tiles, first_row + sweep); row += traversal.blocks) {
          for (int column = first; column < end; column += kChunkTiles) {
            add_chunk(matrix.tile(row, column), std::min(kChunkTiles, end - column) * matrix.part_of(row).tile_bytes);
          }
        }
      }
    }
  }

  [[nodiscard]] const std::vector<ChunkCopy>& copies() const { return copies_; }

 private:
  void add_chunk(const std::byte* from, int bytes) {
    if (end_ % ring_bytes_ + bytes > ring_bytes_) end_ = round_up(end_, ring_bytes_);  // chunks don't wrap
    const auto units = [](int64_t count) { return static_cast<uint16_t>(count / ChunkCopy::kUnit); };
    uint16_t undrained = 0, unfilled = 0;
    const bool is_late = end_ + bytes - matrix_start_ > ring_bytes_;
    int64_t in_flight = bytes;
    for (size_t i = copies_.size(); i-- > 0 && undrained + 1 < kMostChunksInRing; ++undrained) {
      if (end_ + bytes - starts_[i] > ring_bytes_) break;
      in_flight += int64_t{copies_[i].size} * ChunkCopy::kUnit;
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
};

}  // namespace

WeightSchedule schedule_weights(const std::vector<PackedMatrix>& matrices, Traversal traversal, int ring_bytes) {
  WeightSchedule schedule{};
  for (int block = 0; block < traversal.blocks; ++block) {
    BlockSchedule own(ring_bytes);
    for (const PackedMatrix& matrix : matrices) own.add(matrix, traversal, block);
    if (block == 0) {  // no block has more row tiles
      schedule.stride = round_up(static_cast<int>(own.copies().size()), kWarpSize) + 2 * kWarpSize;
      schedule.copies.resize(static_cast<size_t>(traversal.blocks) * schedule.stride);
    }
    std::ranges::copy(own.copies(), &schedule.copies[static_cast<size_t>(block) * schedule.stride]);
  }
  return schedule;
}

}  // namespace quern::cuda
