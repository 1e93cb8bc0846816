// Attention with the heads of an 8B model, and with others.
#include <fmt/core.h>

#include "benchmark/bench.h"
#include "quern/attention.h"

namespace quern::benchmark {
namespace {

constexpr int kHeads = 32, kKvHeads = 8;

struct Sizes {
  int64_t sequences, tokens, positions;
  int head_size = 128;
};

// Several sets of sequences in one pool, on scattered pages.
class Cached {
 public:
  Cached(Bench& bench, CacheType type, const Sizes& sizes)
      : bench_(bench), sizes_(sizes), pages_(sizes.sequences * sizes.positions / kPageTokens) {
    Data& data = bench.data();
    keys_ = data.input(DataType::kF16, {sizes.sequences, sizes.positions, kKvHeads, sizes.head_size}, 0);
    values_ = data.input(DataType::kF16, keys_.shape, 1);
    const FormatInfo& format = format_info(format_named(type == CacheType::kF16 ? "F16" : "Q8_0"));
    bytes_ = static_cast<double>(2 * format.bytes(keys_.shape.elements()));
    turns_ = bench.turns_for(bytes_);
    cache_ = {nullptr, type, turns_ * pages_, kKvHeads, sizes.head_size, bench.device()};
    cache_.data = data.output(DataType::kI16, {static_cast<int64_t>(cache_.bytes() / 2)}, 1).data;
    table_ = data.ids(shuffled(cache_.pages), {sizes.sequences, pages_ / sizes.sequences}, 0);
    zeros_ = data.ids(std::vector<int32_t>(sizes.sequences), {sizes.sequences}, 1);
  }

  [[nodiscard]] Workload storing() const {
    return {.bytes = 2 * bytes_of(keys_) + bytes_, .turns = turns_, .call = [*this](int turn) { store(turn); }};
  }

  [[nodiscard]] Workload attending() const {
    for (int turn = 0; turn < turns_; ++turn) store(turn);
    Data& data = bench_.data();
    const auto start = static_cast<int32_t>(sizes_.positions - sizes_.tokens);
    const Tensor starts = data.ids(std::vector(sizes_.sequences, start), {sizes_.sequences}, 2);
    const Tensor queries = data.input(DataType::kF16, {sizes_.sequences, sizes_.tokens, kHeads, sizes_.head_size}, 2);
    const Tensor out = data.output(DataType::kF16, queries.shape);
    const double mean_visible = start + static_cast<double>(sizes_.tokens + 1) / 2;
    return {.bytes = bytes_ + 2 * bytes_of(out),
            .traffic = kRead,
            .operations = 4 * static_cast<double>(out.shape.elements()) * mean_visible,
            .turns = turns_,
            .call = [=, *this](int turn) {
              attention(queries, cache_, {table(turn), starts}, out, {}, bench_.stream());
            }};
  }

 private:
  [[nodiscard]] Tensor table(int turn) const {
    Tensor own = table_;
    own.data = static_cast<int32_t*>(own.data) + turn * pages_;
    return own;
  }

  void store(int turn) const { store_kv(keys_, values_, cache_, {table(turn), zeros_}, bench_.stream()); }

  Bench& bench_;
  Sizes sizes_;
  int64_t pages_;  // of one set
  double bytes_;
  int turns_;
  KvCache cache_;
  Tensor keys_, values_, table_, zeros_;
};

}  // namespace

void measure_attention(Bench& bench) {
  const int64_t prompt = bench.is_gpu() ? 4096 : 1024, context = 8 * prompt;
  for (const CacheType type : {CacheType::kF16, CacheType::kQ8_0}) {
    const char* type_name = type == CacheType::kF16 ? "F16" : "Q8_0";
    const auto attend = [&](const std::string& variant, const Sizes& sizes) {
      bench.measure(fmt::format("attention {} {}", type_name, variant),
                    [&] { return Cached(bench, type, sizes).attending(); });
    };
    bench.measure(fmt::format("store_kv {}", type_name), [&] {
      return Cached(bench, type, {1, context, context}).storing();
    });
    for (const int head_size : {64, 128, 256}) {
      attend(fmt::format("prefill {} head {}", prompt, head_size), {1, prompt, prompt, head_size});
      attend(fmt::format("decode {} head {}", context, head_size), {1, 1, context, head_size});
    }
    attend(fmt::format("decode 32x{} head 128", context / 32), {32, 1, context / 32});
  }
}

}  // namespace quern::benchmark
