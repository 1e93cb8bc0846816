// The operations that see whole rows. A row is one thread's task.
#include "backends/cpu/rows/row_operations.h"

#include <functional>

#include "backends/alibi.h"
#include "backends/cpu/shared_pool.h"
#include "backends/operations.h"
#include "backends/rope.h"
#include "backends/row_walks.h"

namespace quern::cpu {
namespace {

// Calls body(task, scratch), where `scratch` is the thread's own.
template <class Scratch, class Body>
void for_each_task(int64_t tasks, int64_t work, Stream stream, const Body& body) {
  struct alignas(kCacheLine) Own {
    Scratch scratch;
  };
  const SharedPool pool(stream, work);
  std::vector<Own> owns(pool->threads());
  pool->for_each(tasks, [&](int64_t task, int thread) { body(task, owns[thread].scratch); });
}

struct RowScratch {
  Buffer row, other;
};

std::span<float> floats_in(Buffer& buffer, size_t count) { return {buffer.reserve<float>(count), count}; }

std::vector<float> whole_row(const ConstTensor& tensor) {
  std::vector<float> values(tensor.shape[3]);
  read_floats(tensor, 0, tensor.strides[3], values);
  return values;
}

std::vector<double> frequencies_of(const RopeOptions& options) {
  const RopeFrequencies frequency(options);
  const std::vector<float> factors =
      options.frequency_factors ? whole_row(*options.frequency_factors) : std::vector<float>{};
  std::vector<double> frequencies(options.rotated.value_or(0) / 2);
  for (int64_t i = 0; i < std::ssize(frequencies); ++i)
    frequencies[i] = frequency(i) / (factors.empty() ? 1 : factors[i]);
  return frequencies;
}

}  // namespace

void CpuRows::norm(const NormCall& call, Stream stream) const {
  const NormOptions& options = call.options;
  const int64_t columns = call.out.shape[3];
  const Norm norm{call.kind, options.epsilon, options.gain ? whole_row(*options.gain) : std::vector<float>(columns, 1),
                  options.bias ? whole_row(*options.bias) : std::vector<float>{}};
  const Walk rows(Axes<2>::of(call.out.shape, 3, {call.out.strides, call.x.strides}));
  for_each_task<Buffer>(rows.count(), work_on(call.x), stream, [&](int64_t row, Buffer& scratch) {
    const Offsets<2> at = rows[row];
    const std::span buffer = floats_in(scratch, columns);
    const std::span x = floats_of(call.x, at[1], call.x.strides[3], buffer);
    fill_floats(call.out, at[0], call.out.strides[3], buffer,
                [&](float* out) { kernels_.normalize(norm, x.data(), out); });
  });
}

void CpuRows::scores(const ScoresCall& call, Stream stream) const {
  const SoftmaxOptions& options = call.options;
  const int64_t columns = call.out.shape[3];
  const Walk rows = score_rows(call);
  for_each_task<RowScratch>(rows.count(), work_on(call.scores), stream, [&](int64_t index, RowScratch& scratch) {
    const auto at = rows[index];
    ScoresRow row{.scale = options.scale,
                  .slope = alibi_slope(options.alibi_max_bias, at[ScoreRows::kHead], call.out.shape[1]),
                  .position = options.past + at[ScoreRows::kQuery],
                  .is_causal = call.is_causal,
                  .takes_softmax = call.takes_softmax};
    if (const auto& mask = options.mask) {
      row.mask = floats_of(*mask, at[ScoreRows::kMask], mask->strides[3], floats_in(scratch.other, columns)).data();
    }
    const std::span buffer = floats_in(scratch.row, columns);
    const std::span scores = floats_of(call.scores, at[ScoreRows::kScores], call.scores.strides[3], buffer);
    fill_floats(call.out, at[ScoreRows::kOut], call.out.strides[3], buffer,
                [&](float* out) { kernels_.adjust_scores(row, scores, out); });
  });
}

void CpuRows::rope(const RopeCall& call, Stream stream) const {
  const std::vector<double> frequencies = frequencies_of(call.options);
  const int64_t pairs = std::ssize(frequencies), head_size = call.out.shape[3];
  const Walk tokens = rope_tokens(call);
  for_each_task<RowScratch>(tokens.count(), work_on(call.x), stream, [&](int64_t token, RowScratch& scratch) {
    const Offsets<3> at = tokens[token];
    auto* turns = scratch.other.reserve<float>(2 * pairs);
    const Rotations rotations{pairs, turns, turns + pairs};
    kernels_.find_rotations(static_cast<double>(read_index(call.positions, at[2])), frequencies.data(),
                            rotation_magnitude(call.options), rotations);
    const std::span buffer = floats_in(scratch.row, head_size);
    for (int64_t head = 0; head < call.out.shape[2]; ++head) {
      const std::span x = floats_of(call.x, at[1] + head * call.x.strides[2], call.x.strides[3], buffer);
      fill_floats(call.out, at[0] + head * call.out.strides[2], call.out.strides[3], buffer, [&](float* out) {
        kernels_.rotate(call.options.layout, rotations, x.data(), out);
        if (out != x.data()) std::copy(x.begin() + 2 * pairs, x.end(), out + 2 * pairs);
      });
    }
  });
}

void CpuRows::top_k(const TopKCall& call, Stream stream) const {
  const int64_t columns = call.x.shape[3], k = call.indexes.shape[3];
  // A stretch stays in the cache for its two passes, and is long enough for the time on the keys to be linear.
  const int64_t stretch = std::min(columns, std::max<int64_t>(32768, k));
  const Walk rows = ranked_rows(call);
  for_each_task<RowScratch>(rows.count(), work_on(call.x), stream, [&](int64_t row, RowScratch& scratch) {
    const auto [indexes, values, x] = rows[row];
    const int64_t stride = call.x.strides[3];
    auto* keys = scratch.other.reserve<RankKey>(k + stretch);
    RankKey floor = 0;
    for (int64_t start = 0, count = 0; start < columns; start += stretch, count = k) {
      const std::span buffer = floats_in(scratch.row, std::min(stretch, columns - start));
      count += kernels_.find_candidates(floats_of(call.x, x + start * stride, stride, buffer), start, k, floor,
                                        keys + count);
      std::nth_element(keys, keys + k - 1, keys + count, std::greater{});
      floor = keys[k - 1];
    }
    std::sort(keys, keys + k, std::greater{});
    for (int64_t i = 0; i < k; ++i) {
      write_index(index_of(keys[i]), call.indexes, indexes + i * call.indexes.strides[3]);
    }
    if (call.values.data == nullptr) return;
    // A rank doesn't tell the sign of a zero.
    const std::span highest = floats_in(scratch.row, k);
    for (int64_t i = 0; i < k; ++i) {
      highest[i] = value_of_rank(keys[i] >> 32);
      if (highest[i] == 0) read_floats(call.x, x + index_of(keys[i]) * stride, 1, highest.subspan(i, 1));
    }
    write_floats(highest, call.values, values, call.values.strides[3]);
  });
}

const RowOperations& row_operations() {
  static const CpuRows operations;
  return operations;
}

}  // namespace quern::cpu
