#pragma once

#include <optional>
#include <string>

#include "backends/cuda/embedding.h"

namespace quern::cuda {

// A plan's weights and KV cache on the device.
struct DeviceModel {
  Embeddings embeddings;
  std::vector<Stage> stages;  // the last one gives the logits
  int rotations;              // for each token
  int vocabulary;
  bool has_experts;
  CacheType cache_type;

  [[nodiscard]] int residual_stride() const { return embeddings.tokens.column_tiles * kTileColumns; }
  [[nodiscard]] const Product& output() const { return stages.back().product; }
};

// Why the kernels can't run this plan, or nothing if they can.
std::optional<std::string> plan_obstacle(const Plan& plan);

DeviceModel upload_model(const Plan& plan, const ExecutorOptions& options, const Queue& queue, Arena& arena);

}  // namespace quern::cuda
