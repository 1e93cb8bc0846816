// Arithmetic on single elements, and copies. A task is a tile: a few lines along which the output lies closest.
#include <cstring>

#include "backends/cpu/rows/row_operations.h"
#include "backends/cpu/shared_pool.h"
#include "backends/row_walks.h"

namespace quern::cpu {
namespace {

constexpr int64_t kTurnedSide = 64, kTileElements = kTurnedSide * kTurnedSide;

// The last two count places along an axis, to tell where it ends.
enum : int { kOut, kA, kB, kPlace, kLine, kOperands };
using ElementAxes = Axes<kOperands, kMaxTiledAxes>;

template <class Element>
using TileBuffer = std::array<Element, kTileElements>;

struct Tile {
  Offsets<kOperands> at;
  const Offsets<kOperands>&strides, &line_strides;
  int64_t length, lines;

  [[nodiscard]] int64_t line_start(int operand, int64_t line) const {
    return at[operand] + line * line_strides[operand];
  }

  [[nodiscard]] bool is_turned(int operand) const {
    return lines > 1 && length <= kTurnedSide && line_strides[operand] != 0 &&
           std::abs(line_strides[operand]) < std::abs(strides[operand]);
  }

  // For an input that is turned. read(offset, stride, elements) gets a run of it.
  template <class Element, class Read>
  void turn(int operand, TileBuffer<Element>& turned, const Read& read) const {
    alignas(kCacheLine) TileBuffer<Element> across;
    for (int64_t place = 0; place < length; ++place) {
      read(at[operand] + place * strides[operand], line_strides[operand], std::span(&across[place * lines], lines));
    }
    for (int64_t line = 0; line < lines; ++line) {
#pragma GCC unroll 8
      for (int64_t place = 0; place < length; ++place) turned[line * length + place] = across[place * lines + line];
    }
  }
};

template <class Body>
void for_each_tile(const ElementAxes& axes, const Tensor& out, Stream stream, const Body& body) {
  const int turned = axes.cross_axis(), cross = std::max(turned, 1);
  const int64_t length = std::min(axes[0].size, turned != 0 ? kTurnedSide : kTileElements);
  const int64_t lines = kTileElements / length;
  ElementAxes steps = axes;
  steps[0].strides[kPlace] = steps[cross].strides[kLine] = 1;
  steps[0].take_steps_of(length);
  steps[cross].take_steps_of(lines);
  const Walk tiles(steps);
  SharedPool(stream, work_on(out))->for_each(tiles.count(), [&](int64_t index, int /*thread*/) {
    const Offsets<kOperands> at = tiles[index];
    body(Tile{at, axes[0].strides, axes[cross].strides, std::min(length, axes[0].size - at[kPlace]),
              std::min(lines, axes[cross].size - at[kLine])});
  });
}

// An input's lines of a tile, as floats.
class Input {
 public:
  Input(const ConstTensor& tensor, const Tile& tile, int operand) : tensor_(tensor), tile_(tile), operand_(operand) {
    if (!tile.is_turned(operand)) return;
    tile.turn(operand, buffer_,
              [&](int64_t offset, int64_t stride, std::span<float> run) { read_floats(tensor, offset, stride, run); });
  }

  std::span<const float> line(int64_t line) {
    if (tile_.is_turned(operand_)) return std::span(&buffer_[line * tile_.length], tile_.length);
    const std::span buffer(buffer_.data(), tile_.length);
    return floats_of(tensor_, tile_.line_start(operand_, line), tile_.strides[operand_], buffer);
  }

 private:
  alignas(kCacheLine) TileBuffer<float> buffer_;
  const ConstTensor& tensor_;
  const Tile& tile_;
  int operand_;
};

template <class Bits>
void move_run(const Bits* from, int64_t from_stride, Bits* to, int64_t to_stride, int64_t count) {
  if (from_stride == 1 && to_stride == 1) return void(std::memmove(to, from, count * sizeof(Bits)));
  for (int64_t i = 0; i < count; ++i) to[i * to_stride] = from[i * from_stride];
}

template <class Bits>
void move_tile(const Tile& tile, const Bits* x, Bits* out) {
  alignas(kCacheLine) TileBuffer<Bits> turned;
  const bool is_turned = tile.is_turned(kA);
  if (is_turned) {
    tile.turn(kA, turned, [&](int64_t offset, int64_t stride, std::span<Bits> run) {
      move_run(x + offset, stride, run.data(), 1, std::ssize(run));
    });
  }
  for (int64_t line = 0; line < tile.lines; ++line) {
    move_run(is_turned ? &turned[line * tile.length] : x + tile.line_start(kA, line), is_turned ? 1 : tile.strides[kA],
             out + tile.line_start(kOut, line), tile.strides[kOut], tile.length);
  }
}

}  // namespace

void CpuRows::elementwise(const ElementwiseCall& call, Stream stream) const {
  const auto axes = ElementAxes::of(call.out.shape, kMaxRank, {call.out.strides, call.a.strides, call.b.strides});
  for_each_tile(axes, call.out, stream, [&](const Tile& tile) {
    Input a(call.a, tile, kA), b(call.b, tile, kB);
    alignas(kCacheLine) TileBuffer<float> results;
    for (int64_t line = 0; line < tile.lines; ++line) {
      fill_floats(call.out, tile.line_start(kOut, line), tile.strides[kOut], std::span(results.data(), tile.length),
                  [&](float* out) {
                    kernels_.compute(call.arithmetic, a.line(line),
                                     call.b.data != nullptr ? b.line(line).data() : nullptr, call.factor, out);
                  });
    }
  });
}

void CpuRows::copy(const ConstTensor& x, const Tensor& out, Stream stream) const {
  for_each_tile(tiled_axes<kOperands>(x, out), out, stream, [&](const Tile& tile) {
    const auto move = [&]<class Bits>(Bits* to) { move_tile(tile, static_cast<const Bits*>(x.data), to); };
    if (x.type != out.type) {
      Input input(x, tile, kA);
      for (int64_t line = 0; line < tile.lines; ++line) {
        write_floats(input.line(line), out, tile.line_start(kOut, line), tile.strides[kOut]);
      }
    } else if (size_of(out.type) == 2) {
      move(static_cast<uint16_t*>(out.data));
    } else if (size_of(out.type) == 4) {
      move(static_cast<uint32_t*>(out.data));
    } else {
      move(static_cast<uint64_t*>(out.data));
    }
  });
}

}  // namespace quern::cpu
