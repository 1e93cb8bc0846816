// The commands, each in a file of its own. They throw on failure.
#pragma once

#include <string>
#include <vector>

#include "quern/sampling.h"

namespace quern::cli {

struct ModelArguments {
  std::string source;
  std::string device = "auto";
  int threads = 0;
};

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

struct LogitsArguments {
  ModelArguments model;
  std::vector<Token> tokens;
  std::string output;
  bool step = false;
};
void logits(const LogitsArguments& arguments);

}  // namespace quern::cli
