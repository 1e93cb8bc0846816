#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <nlohmann/json.hpp>
#include <random>

#include "cli/commands.h"
#include "cli/console.h"
#include "cli/progress_bar.h"
#include "engine/capacity.h"

namespace quern::cli {
namespace {

using Report = nlohmann::ordered_json;

constexpr int kWarmUpSteps = 16;

class Stopwatch {
 public:
  [[nodiscard]] double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

// Tokens a second, over the whole batch.
struct Rates {
  double prefill = 0;
  double decode = 0;
};

// A batch of sequences of random tokens, filled up to the depth.
class Workload {
 public:
  Workload(Engine& engine, const BenchArguments& arguments) : engine_(engine), arguments_(arguments) {
    for (int i = 0; i < arguments.batch; ++i) {
      batch_.push_back(sequences_.emplace_back(engine.new_sequence()).get());
      Sampling sampling = arguments.sampling;
      sampling.seed += i;
      batch_.back()->set_sampling(sampling);
    }
    if (arguments.depth > 0) {
      append_random(arguments.depth);
      engine_.advance(batch_);
    }
  }

  // Prefills the prompt from the depth on, then decodes after it.
  Rates run(int decode_steps) {
    for (Sequence* sequence : batch_) sequence->truncate(arguments_.depth);
    append_random(std::max(arguments_.prompt, 1));  // without a prompt, decoding needs a token to start from
    Rates rates;
    if (arguments_.prompt > 0) rates.prefill = rate(1, arguments_.prompt);
    if (decode_steps > 0) rates.decode = rate(decode_steps, 1);
    return rates;
  }

 private:
  void append_random(int count) {
    std::vector<Token> tokens(count);
    for (Sequence* sequence : batch_) {
      for (Token& token : tokens) token = static_cast<Token>(random_() % engine_.limits().vocabulary);
      sequence->append(tokens);
    }
  }

  double rate(int advances, int tokens_each) {
    const Stopwatch stopwatch;
    for (int i = 0; i < advances; ++i) engine_.advance(batch_, i + 1 < advances);
    return static_cast<double>(advances) * tokens_each * arguments_.batch / stopwatch.seconds();
  }

  Engine& engine_;
  const BenchArguments& arguments_;
  std::vector<std::unique_ptr<Sequence>> sequences_;
  std::vector<Sequence*> batch_;
  std::mt19937 random_;
};

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[values.size() / 2] + values[(values.size() - 1) / 2]) / 2;
}

std::string as_table(const Report& report) {
  std::string table;
  for (const auto& [name, value] : report.items()) {
    if (value.is_array()) continue;
    const std::string text = value.is_string()         ? value.get<std::string>()
                             : value.is_number_float() ? fmt::format("{:.2f}", value.get<double>())
                                                       : value.dump();
    table += fmt::format("{:<22}{}\n", name, text);
  }
  return table;
}

}  // namespace

void bench(const BenchArguments& arguments) {
  const Stopwatch loading;
  const Plan plan = build_plan(open_model(arguments.model.source, download_bar())).plan;
  const auto [device, passed_over] = choose_device(parse_device(arguments.model.device), plan);
  tell_passed_over(passed_over);
  const Capacity capacity{arguments.batch, int64_t{arguments.depth} + arguments.prompt + arguments.generate,
                          arguments.model.cache_type};
  const auto free_before = static_cast<int64_t>(free_memory(device));
  const std::unique_ptr<Engine> engine = start_engine(plan, device, capacity, arguments.model.threads);
  const double load_seconds = loading.seconds();

  Workload workload(*engine, arguments);
  workload.run(std::min(arguments.generate, kWarmUpSteps));
  std::vector<double> prefill;
  std::vector<double> decode;
  for (int i = 0; i < arguments.repeat; ++i) {
    const Rates rates = workload.run(arguments.generate);
    prefill.push_back(rates.prefill);
    decode.push_back(rates.decode);
  }

  Report report = {{"model", arguments.model.source},
                   {"device", describe(device)},
                   {"prompt", arguments.prompt},
                   {"generate", arguments.generate},
                   {"batch", arguments.batch},
                   {"depth", arguments.depth},
                   {"prefill_tokens_per_s", median(prefill)},
                   {"decode_tokens_per_s", median(decode)},
                   {"prefill_samples", prefill},
                   {"decode_samples", decode},
                   {"load_seconds", load_seconds},
                   {"weight_bytes", weight_bytes(plan)},
                   {"kv_cache_bytes", kv_bytes(plan, capacity)}};
  if (device.kind == DeviceKind::kCuda) {
    report["device_memory_bytes"] = free_before - static_cast<int64_t>(free_memory(device));
  }
  print(arguments.json ? report.dump(-1, ' ', false, Report::error_handler_t::replace) + '\n' : as_table(report));
}

}  // namespace quern::cli
