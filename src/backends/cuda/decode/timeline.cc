#include "backends/cuda/decode/timeline.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <fstream>

#include "backends/cuda/decode/decode.h"
#include "quern/error.h"

namespace quern::cuda {
namespace {

const char* name_of(const std::vector<Stage>& stages, size_t index) {
  if (stages[index].is_attention) return "attention";
  if (index + 1 == stages.size()) return "logits";
  const Epilogue epilogue = stages[index].product.epilogue;
  if (epilogue == Epilogue::kStore) return stages[index + 1].is_attention ? "qkv" : "router";
  if (epilogue != Epilogue::kAccumulate) return "up";
  return stages[index - 1].is_attention ? "output" : "down";
}

}  // namespace

void write_timeline(const std::string& path, const uint64_t* timeline, const std::vector<Stage>& stages, int blocks) {
  std::vector<uint64_t> times(stages.size() * blocks * kMoments);
  check(cudaMemcpy(times.data(), timeline, times.size() * sizeof(uint64_t), cudaMemcpyDeviceToHost),
        "reading the timeline");
  std::ofstream file(path);
  file << "stage,kind,block,input_arrived,summed,finished\n";
  for (size_t row = 0; row < stages.size() * blocks; ++row) {
    file << fmt::format("{},{},{},{}\n", row / blocks, name_of(stages, row / blocks), row % blocks,
                        fmt::join(std::span(times).subspan(row * kMoments, kMoments), ","));
  }
  if (!file.flush()) throw Error(fmt::format("can't write the timeline to {}", path));
}

}  // namespace quern::cuda
