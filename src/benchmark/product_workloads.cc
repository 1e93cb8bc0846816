// Products with F32 inputs and outputs, over weights that no cache holds.
#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "benchmark/bench.h"
#include "quern/products.h"

namespace quern::benchmark {
namespace {

// Enough copies of some weights to fill a large tensor, packed when they are first needed.
class Copies {
 public:
  Copies(Bench& bench, const FormatInfo& info, const Shape& shape) : bench_(bench), info_(info), shape_(shape) {}

  [[nodiscard]] double bytes() const { return static_cast<double>(info_.bytes(shape_.elements())); }
  const std::vector<Weights>& packed() {
    while (std::ssize(packed_) < bench_.turns_for(bytes())) {
      packed_.emplace_back(bench_.data().blocks(info_.format, shape_), bench_.device(), bench_.stream());
    }
    return packed_;
  }

  // All but the call. `share_read` is of one copy.
  Workload workload(const Tensor& x, const Tensor& out, double share_read = 1) {
    return {.bytes = share_read * bytes() + bytes_of(x) + bytes_of(out),
            .traffic = kRead,
            .operations = 2 * static_cast<double>(out.shape.elements()) * static_cast<double>(x.shape[1]),
            .arithmetic = info_.block_weights > 1 ? kQuantizedMath : kFloatMath,
            .turns = static_cast<int>(packed().size())};
  }

 private:
  Bench& bench_;
  const FormatInfo& info_;
  Shape shape_;
  std::vector<Weights> packed_;
};

const std::vector<int>& chosen(const std::vector<int>& given, const std::vector<int>& usual) {
  return given.empty() ? usual : given;
}

void measure_matmul(Bench& bench, const FormatInfo& info) {
  const std::vector<int> usual_shape = {bench.is_gpu() ? 14'336 : 4096, bench.is_gpu() ? 4096 : 2048};
  std::vector<int> usual_tokens = {1, 4, 8, 16, 32, 64, 512};
  if (bench.is_gpu()) usual_tokens.push_back(2048);
  const int64_t rows = chosen(bench.selection().shape, usual_shape)[0];
  const int64_t columns = chosen(bench.selection().shape, usual_shape)[1];
  if (columns % info.block_weights != 0) return;
  Copies copies(bench, info, {rows, columns});
  for (const int tokens : chosen(bench.selection().tokens, usual_tokens)) {
    bench.measure(fmt::format("matmul {} {}x{} tokens {}", info.name, rows, columns, tokens), [&] {
      const Tensor x = bench.data().input(DataType::kF32, {tokens, columns});
      const Tensor out = bench.data().output(DataType::kF32, {tokens, rows});
      Workload workload = copies.workload(x, out);
      workload.call = [&, x, out](int turn) { matmul(copies.packed()[turn], x, out, {}, bench.stream()); };
      return workload;
    });
  }
}

// Few pairs take distinct experts, and successive calls the next ones. Many pairs take any, which loads them unevenly.
std::vector<int32_t> routes(int64_t pairs, int experts) {
  if (pairs <= experts) return shuffled(experts);
  std::vector<int32_t> ids(pairs);
  std::mt19937 random;
  for (int32_t& id : ids) id = static_cast<int32_t>(random() % experts);
  return ids;
}

// A 30B model's gate.
void measure_experts(Bench& bench, const FormatInfo& info) {
  constexpr int64_t kRows = 768, kColumns = 2048, kSlots = 8;
  const int experts = bench.is_gpu() ? 128 : 32;
  const std::vector<int> usual_tokens = bench.is_gpu() ? std::vector{1, 8, 2048} : std::vector{1, 128};
  Copies copies(bench, info, {experts, kRows, kColumns});
  for (const int tokens : chosen(bench.selection().tokens, usual_tokens)) {
    bench.measure(fmt::format("expert_matmul {} {} of {} tokens {}", info.name, kSlots, experts, tokens), [&] {
      const int64_t pairs = tokens * kSlots;
      const std::vector<int32_t> all = routes(pairs, experts);
      const auto sets = static_cast<int>(std::ssize(all) / pairs);
      std::vector<int> is_used(experts);
      for (const int32_t id : std::span(all).first(pairs)) is_used[id] = 1;

      const Tensor ids = bench.data().ids(all, {tokens, kSlots});
      const Tensor x = bench.data().input(DataType::kF32, {tokens, kColumns});
      const Tensor out = bench.data().output(DataType::kF32, {tokens, kSlots, kRows});
      Workload workload = copies.workload(x, out, std::reduce(is_used.begin(), is_used.end(), 0.0) / experts);
      workload.turns *= sets;
      workload.call = [&, ids, x, out, sets, pairs](int turn) {
        Tensor own = ids;
        own.data = static_cast<int32_t*>(ids.data) + turn % sets * pairs;
        expert_matmul(copies.packed()[turn / sets], x, own, out, {}, bench.stream());
      };
      return workload;
    });
  }
}

}  // namespace

void measure_products(Bench& bench) {
  for (const FormatInfo& info : all_formats()) measure_experts(bench, info);
  for (const FormatInfo& info : all_formats()) measure_matmul(bench, info);
}

}  // namespace quern::benchmark
