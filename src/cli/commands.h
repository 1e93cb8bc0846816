// The commands, each in a file of its own. They throw on failure.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "benchmark/benchmark.h"
#include "quern/session.h"

namespace quern::cli {

struct ModelArguments {
  std::string source;
  std::string device = "auto";
  int threads = 0;
  CacheType cache_type = CacheType::kF16;
};

struct RunArguments {
  ModelArguments model;
  std::optional<std::string> prompt;  // standard input if absent
  Sampling sampling;
  std::optional<int> max_tokens;
  int context = 0;
  bool raw = false;
  bool special = false;
  bool chat = false;
  bool verbose = false;
  std::optional<std::string> system, template_file;
  std::optional<bool> thinking;
  std::string variables;
};
void run(const RunArguments& arguments);

struct BenchArguments {
  ModelArguments model;
  Sampling sampling;
  int prompt = 512;
  int generate = 128;
  int batch = 1;
  int depth = 0;
  int repeat = 3;
  bool json = false;
};
void bench(const BenchArguments& arguments);
// Takes the device, the threads and the form of the report from `arguments`.
void bench_operations(const BenchArguments& arguments, const benchmark::Selection& selection);

struct SelftestArguments {
  std::string device = "auto";
  std::vector<std::string> wanted, unwanted;
  uint64_t seed = 0;
  std::optional<int> cases;
};
void selftest(const SelftestArguments& arguments);

struct LogitsArguments {
  ModelArguments model;
  std::vector<Token> tokens;
  std::string output;
  bool step = false;
};
void logits(const LogitsArguments& arguments);

struct TokenizeArguments {
  std::string source;
  std::string file = "-";
  bool special = false;
};
void tokenize(const TokenizeArguments& arguments);

struct PerplexityArguments {
  ModelArguments model;
  std::string file = "-";
  std::optional<std::string> against;
  std::optional<std::string> against_device;  // the model's own if absent
  std::optional<int> context;
};
void perplexity(const PerplexityArguments& arguments);

struct InspectArguments {
  std::string source;
};
void inspect(const InspectArguments& arguments);

}  // namespace quern::cli
