// A thread turns the same pairs in several heads of one token, so that they share the work on the angles.
#include "backends/rope.h"

#include "backends/cuda/layers.cuh"
#include "backends/cuda/rows/row_operations.h"
#include "backends/cuda/rows/row_parts.cuh"
#include "backends/row_walks.h"

namespace quern::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kFewTokens = 256;

enum : uint8_t { kOut, kX, kPosition, kOperands };

// A thread has two shares, which between them hold whole pairs. Slots number the threads along a head: first through
// the part that turns, then through the rest, which is taken in two halves and copied.
// With runs, a share has a run from each of four heads. Without, it has an element from each of sixteen.
struct RopeTask {
  Walk<kOperands> tokens;
  Divisor slots, head_groups;
  int64_t threads;
  int64_t heads, head_distance;  // a thread has heads that are this far apart
  int64_t pairs, rest;
  bool has_runs, is_adjacent;
  Operand out, x;
  Extents out_strides, x_strides;
  ConstTensor positions, factors;
  RopeFrequencies frequencies;
  float magnitude;
};

__global__ void __launch_bounds__(kThreads, 5) turn_pairs(const __grid_constant__ RopeTask task) {
  int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= task.threads) return;
  const int64_t place = task.slots.take_remainder(index) * (task.has_runs ? kRunLength : 1);
  int64_t head = task.head_groups.take_remainder(index);
  const Offsets<kOperands> at = task.tokens[index];

  const bool turns = place < task.pairs;
  const bool pairs_within_runs = task.is_adjacent && task.has_runs;
  int64_t column = place, distance = task.pairs;  // of the first share, and from there to the second
  if (!turns) {
    column += task.pairs;
    distance = task.rest / 2;  // of an odd rest, two threads copy the middle
  } else if (task.is_adjacent && !task.has_runs) {
    column *= 2;
    distance = 1;
  }

  // The thread's heads can be on their way while it works out the angles.
  if (task.has_runs && task.x.type != DataType::kF32) {
    const auto* first = static_cast<const uint16_t*>(task.x.data) + at[kX] + head * task.x_strides[2] + column;
#pragma unroll 1
    for (int64_t own = head; own < task.heads; own += task.head_distance, first += task.x.run_step) {
      prefetch_line(first);
      prefetch_line(first + distance);
    }
  }

  float2 rotations[kRunLength];
  if (turns) {
    const auto position = static_cast<double>(load_index(task.positions.data, task.positions.type, at[kPosition]));
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) {
      if (i > 0 && !task.has_runs) {
        rotations[i] = rotations[0];
        continue;
      }
      const int64_t pair = pairs_within_runs ? (place + i / 2 * task.pairs) / 2 + i % 2 : place + i;
      double frequency = task.frequencies(pair);
      if (task.factors.data != nullptr) {
        frequency /= load_float(task.factors.data, task.factors.type, pair * task.factors.strides[3]);
      }
      const float2 rotation = rotation_at(position, frequency);
      rotations[i] = {rotation.x * task.magnitude, rotation.y * task.magnitude};
    }
  }
  const auto turn = [&](float& first, float& second, int which) {
    const float2 pair = rotated({first, second}, rotations[which]);
    first = pair.x;
    second = pair.y;
  };

#pragma unroll 1
  for (; head < task.heads; head += (task.has_runs ? kShareRuns : kShareLength) * task.head_distance) {
    const int count = share_count(task.has_runs, head, task.head_distance, task.heads);
    const int64_t from = at[kX] + head * task.x_strides[2] + column * task.x_strides[3];
    Share low, high;
    load_share(task.x, from, count, low);
    load_share(task.x, from + distance * task.x_strides[3], count, high);
    if (turns && pairs_within_runs) {
#pragma unroll
      for (int i = 0; i < kShareLength; i += 2) {
        turn(low[i], low[i + 1], i / 2 % 2);
        turn(high[i], high[i + 1], 2 + i / 2 % 2);
      }
    } else if (turns) {
      over_share([&](int i) { turn(low[i], high[i], i % kRunLength); });
    }
    const int64_t to = at[kOut] + head * task.out_strides[2] + column * task.out_strides[3];
    store_share(task.out, to, count, low);
    store_share(task.out, to + distance * task.out_strides[3], count, high);
  }
}

}  // namespace

void CudaRows::rope(const RopeCall& call, Stream stream) const {
  const RopeOptions& options = call.options;
  const int64_t heads = call.out.shape[2], pairs = options.rotated.value_or(0) / 2;
  const int64_t rest = call.x.data == call.out.data ? 0 : call.out.shape[3] - 2 * pairs;
  const bool has_runs = are_packed(call.x, call.out) && pairs % kRunLength == 0 && rest % (2 * kRunLength) == 0;
  const int64_t slots = (pairs + divide_up(rest, 2)) / (has_runs ? kRunLength : 1);
  if (slots == 0) return;
  const Walk tokens = rope_tokens(call);
  // A few tokens need more threads, rather than fewer angles.
  const int shares = tokens.count() < kFewTokens ? 1 : 2;
  const int64_t head_groups = divide_up(heads, has_runs ? shares * kShareRuns : kShareLength);
  const auto operand = [&](const ConstTensor& tensor) {
    const int64_t distance = head_groups * tensor.strides[2];
    return has_runs ? Operand::in_runs(tensor.data, tensor.type, true, 1, distance)
                    : Operand::spread(tensor.data, tensor.type, distance);
  };
  const RopeTask task{.tokens = tokens,
                      .slots = Divisor(slots),
                      .head_groups = Divisor(head_groups),
                      .threads = tokens.count() * head_groups * slots,
                      .heads = heads,
                      .head_distance = head_groups,
                      .pairs = pairs,
                      .rest = rest,
                      .has_runs = has_runs,
                      .is_adjacent = options.layout == RopeLayout::kAdjacent,
                      .out = operand(call.out),
                      .x = operand(call.x),
                      .out_strides = call.out.strides,
                      .x_strides = call.x.strides,
                      .positions = call.positions,
                      .factors = options.frequency_factors.value_or(ConstTensor{}),
                      .frequencies = RopeFrequencies(options),
                      .magnitude = rotation_magnitude(options)};
  const Launch launch(call.out.device, stream);
  turn_pairs<<<blocks_for(task.threads, kThreads), kThreads, 0, launch.stream()>>>(task);
  check(cudaGetLastError(), "launching RoPE");
}

}  // namespace quern::cuda
