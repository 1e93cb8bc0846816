#pragma once

#include "gguf/metadata.h"
#include "models/architecture.h"

namespace quern {

struct Hyperparameters {
  int context = 0;
  int layers = 0;
  int width = 0;
  int feed_forward = 0;  // of each expert, if there are any
  int experts = 0;
  int used_experts = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  float norm_epsilon = 0;
  int rope_pairs = 0;
  double rope_base = 0;
  double rope_stretch = 1;  // linear scaling: positions are divided by it

  // In radians a position, before a model's own frequency factors.
  [[nodiscard]] double rope_frequency(int pair) const;
};

// Throws, naming the key, if a value is out of range or asks for something that a plan can't express.
Hyperparameters read_hyperparameters(const Metadata& metadata, const Architecture& architecture);

}  // namespace quern
