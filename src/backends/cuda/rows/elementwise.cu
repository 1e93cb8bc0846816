// Arithmetic on single elements, and copies. Where an input lies across the output, tiles turn in shared memory.
#include "backends/cuda/layers.cuh"
#include "backends/cuda/rows/row_operations.h"
#include "backends/cuda/rows/shares.cuh"
#include "backends/row_walks.h"

namespace quern::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kTileSide = 64;
static_assert(kTileSide * kTileSide == kThreads * kShareLength);

// The last two count places along an axis, to tell where it ends.
enum : uint8_t { kOut, kA, kB, kPlace, kCrossPlace, kOperands };
constexpr int kTensors = kPlace;
using ElementAxes = Axes<kOperands, kMaxTiledAxes>;
using ElementWalk = Walk<kOperands, kMaxTiledAxes>;

struct Formula {
  bool is_copy;
  Arithmetic arithmetic;
  float factor;
  Operand operands[kTensors];

  // load(operand, share) gets an input.
  template <class Load>
  __device__ __forceinline__ void compute(Share& a, Load load) const {
    load(kA, a);
    if (is_copy) return;
    if (arithmetic == Arithmetic::kSilu || arithmetic == Arithmetic::kGatedSilu) {
      over_share([&](int i) { a[i] = activate(Activation::kSilu, a[i]); });
    } else if (arithmetic == Arithmetic::kGelu || arithmetic == Arithmetic::kGatedGelu) {
      over_share([&](int i) { a[i] = activate(Activation::kGelu, a[i]); });
    } else if (arithmetic == Arithmetic::kScale) {
      over_share([&](int i) { a[i] *= factor; });
    }
    if (operands[kB].data == nullptr) return;
    Share b;
    load(kB, b);
    if (arithmetic == Arithmetic::kAdd) {
      over_share([&](int i) { a[i] += b[i]; });
    } else if (arithmetic == Arithmetic::kDivide) {
      over_share([&](int i) { a[i] /= b[i]; });
    } else {
      over_share([&](int i) { a[i] *= b[i]; });
    }
  }
};

// One axis is cut into equal lengths, and a thread has the same place in each.
struct Cut {
  bool has_runs;
  int64_t length, size;
};

__global__ void __launch_bounds__(kThreads, 4)
    map_elements(const __grid_constant__ Formula formula, const __grid_constant__ ElementWalk walk, const Cut cut) {
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (thread >= walk.count()) return;
  const Offsets<kOperands> at = walk[thread];
  const int count = share_count(cut.has_runs, at[kPlace], cut.length, cut.size);
  Share values;
  formula.compute(values, [&](int operand, Share& share)
                              QUERN_INLINE { load_share(formula.operands[operand], at[operand], count, share); });
  store_share(formula.operands[kOut], at[kOut], count, values);
}

// How the threads take one tensor's tile: in lines, along which the tensor lies closest.
struct Lines {
  bool is_turned;  // they cross the output's
  bool has_runs;
  int64_t stride, line_stride;

  [[nodiscard]] QUERN_PORTABLE int line_distance() const { return has_runs ? kTileSide / kShareRuns : kShareRuns; }
  [[nodiscard]] __device__ int first_place() const { return threadIdx.x * (has_runs ? kRunLength : 1) % kTileSide; }
  [[nodiscard]] __device__ int first_line() const { return threadIdx.x * (has_runs ? kRunLength : 1) / kTileSide; }
  [[nodiscard]] __device__ int64_t offset() const { return first_place() * stride + first_line() * line_stride; }

  [[nodiscard]] __device__ int count(int64_t places, int64_t lines) const {
    return first_place() < places ? share_count(has_runs, first_line(), line_distance(), lines) : 0;
  }

  // Calls visit(i, line, place) for each element of the thread's share.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    const int line = first_line(), place = first_place();
    if (has_runs) {
      over_share([&](int i) { visit(i, line + i / kRunLength * (kTileSide / kShareRuns), place + i % kRunLength); });
    } else {
      over_share([&](int i) { visit(i, line + i * kShareRuns, place); });
    }
  }
};

struct Tiling {
  Lines lines[kTensors];
  int64_t size, cross_size;
};

__global__ void __launch_bounds__(kThreads, 4)
    map_tiles(const __grid_constant__ Formula formula, const __grid_constant__ ElementWalk walk,
              const __grid_constant__ Tiling tiling) {
  __shared__ float tile[kTileSide][kTileSide + 1];
  const Offsets<kOperands> at = walk[blockIdx.x];
  const int64_t left = tiling.size - at[kPlace], cross_left = tiling.cross_size - at[kCrossPlace];
  const Lines& out = tiling.lines[kOut];
  Share values;
  formula.compute(values, [&](int operand, Share& share) QUERN_INLINE {
    const Lines& lines = tiling.lines[operand];
    const int count = lines.is_turned ? lines.count(cross_left, left) : lines.count(left, cross_left);
    load_share(formula.operands[operand], at[operand] + lines.offset(), count, share);
    if (!lines.is_turned) return;
    if (operand == kB) __syncthreads();
    lines.for_each([&](int i, int line, int place) { tile[place][line] = share[i]; });
    __syncthreads();
    out.for_each([&](int i, int line, int place) { share[i] = tile[line][place]; });
  });
  store_share(formula.operands[kOut], at[kOut] + out.offset(), out.count(left, cross_left), values);
}

bool has_packed_runs(const Operand& operand, int index, const ElementAxes& axes, int along) {
  auto elements = static_cast<int64_t>(reinterpret_cast<uintptr_t>(operand.data) / size_of(operand.type));
  for (int i = 0; i < axes.count(); ++i) elements |= i == along ? axes[i].size : axes[i].strides[index];
  return axes[along].strides[index] == 1 && elements % kRunLength == 0;
}

// The outermost that leaves few threads idle, or else the one that leaves the fewest.
int axis_to_cut(const ElementAxes& axes, int parts) {
  const auto busy = [&](int i) {
    return std::min(0.9, static_cast<double>(axes[i].size) / static_cast<double>(round_up(axes[i].size, parts)));
  };
  int best = 0;
  for (int i = 1; i < axes.count(); ++i) best = busy(i) >= busy(best) ? i : best;
  return best;
}

void launch_elements(const Launch& launch, Formula formula, ElementAxes axes) {
  const bool has_runs = has_packed_runs(formula.operands[kOut], kOut, axes, 0);
  const ElementAxes whole = axes;
  if (has_runs) axes[0].take_steps_of(kRunLength);
  const int parts = has_runs ? kShareRuns : kShareLength;
  ElementAxes::Axis& axis = axes[axis_to_cut(axes, parts)];
  const Cut cut{has_runs, divide_up(axis.size, parts), axis.size};
  axis.size = cut.length;
  axis.strides[kPlace] = 1;
  for (int i = 0; i < kTensors; ++i) {
    Operand& operand = formula.operands[i];
    const int64_t distance = cut.length * axis.strides[i];
    operand = has_runs ? Operand::in_runs(operand.data, operand.type, has_packed_runs(operand, i, whole, 0),
                                          whole[0].strides[i], distance)
                       : Operand::spread(operand.data, operand.type, distance);
  }
  const ElementWalk walk(axes);
  map_elements<<<blocks_for(walk.count(), kThreads), kThreads, 0, launch.stream()>>>(formula, walk, cut);
}

void launch_tiles(const Launch& launch, Formula formula, ElementAxes axes, int cross) {
  Tiling tiling{.size = axes[0].size, .cross_size = axes[cross].size};
  for (int i = 0; i < kTensors; ++i) {
    Operand& operand = formula.operands[i];
    const bool is_turned = axes.lies_closer(i, cross, 0);
    const int along = is_turned ? cross : 0;
    const bool is_packed = has_packed_runs(operand, i, axes, along);
    const Lines lines{is_turned, is_turned || i == kOut ? is_packed : tiling.lines[kOut].has_runs,
                      axes[along].strides[i], axes[cross - along].strides[i]};
    const int64_t distance = lines.line_distance() * lines.line_stride;
    operand = lines.has_runs ? Operand::in_runs(operand.data, operand.type, is_packed, lines.stride, distance)
                             : Operand::spread(operand.data, operand.type, distance);
    tiling.lines[i] = lines;
  }
  axes[0].strides[kPlace] = axes[cross].strides[kCrossPlace] = 1;
  axes[0].take_steps_of(kTileSide);
  axes[cross].take_steps_of(kTileSide);
  const ElementWalk walk(axes);
  map_tiles<<<blocks_for(walk.count(), 1), kThreads, 0, launch.stream()>>>(formula, walk, tiling);
}

void apply(const Formula& formula, const ElementAxes& axes, Device device, Stream stream) {
  const Launch launch(device, stream);
  if (const int cross = axes.cross_axis(); cross != 0) {
    launch_tiles(launch, formula, axes, cross);
  } else {
    launch_elements(launch, formula, axes);
  }
  check(cudaGetLastError(), "launching an element-wise operation");
}

}  // namespace

void CudaRows::elementwise(const ElementwiseCall& call, Stream stream) const {
  const auto operand = [](const ConstTensor& tensor) { return Operand::spread(tensor.data, tensor.type, 0); };
  apply({false, call.arithmetic, call.factor, {operand(call.out), operand(call.a), operand(call.b)}},
        ElementAxes::of(call.out.shape, kMaxRank, {call.out.strides, call.a.strides, call.b.strides}), call.out.device,
        stream);
}

void CudaRows::copy(const ConstTensor& x, const Tensor& out, Stream stream) const {
  const auto operand = [&](const ConstTensor& tensor) {
    const DataType bits = size_of(out.type) == 2 ? DataType::kI16 : DataType::kF32;
    return Operand::spread(tensor.data, x.type == out.type ? bits : tensor.type, 0);
  };
  apply({.is_copy = true, .operands = {operand(out), operand(x)}},
        tiled_axes<kOperands>(x, out, size_of(out.type) == 8 ? 2 : 1), out.device, stream);
}

}  // namespace quern::cuda
