// The kernels on rows, as one table for each instruction set. They run on the calling thread and don't allocate.
// An output has the length of its input, and may be the same memory.
#pragma once

#include <span>

#include "backends/cpu/targets.h"
#include "backends/rank.h"
#include "backends/row_operations.h"

namespace quern::cpu {

// What becomes of one row of a ScoresCall.
struct ScoresRow {
  float scale;
  const float* mask;  // or null
  float slope;
  int64_t position;  // of the query
  bool is_causal, takes_softmax;
};

// How far each pair of a head turns at one position.
struct Rotations {
  int64_t pairs;
  float *cosines, *sines;
};

// Weights with a byte for each code. A group's length is a multiple of 16.
struct CodedWeights {
  const uint8_t* codes;
  const uint8_t* levels;  // 16 of them, or null if a code is its own
  int code_bias, group_weights;
  const float* scales;
  const float* offsets;  // or null
};

struct RowKernels {
  // `input` and `output` have the length of the norm's gain.
  void (*normalize)(const Norm& norm, const float* input, float* output);
  // values = activation(values) * factors, where `factors` may be null.
  void (*activate)(Activation activation, std::span<float> values, const float* factors);
  // `b` is null if there is one input.
  void (*compute)(Arithmetic arithmetic, std::span<const float> a, const float* b, float factor, float* output);
  void (*adjust_scores)(const ScoresRow& row, std::span<const float> scores, float* output);
  void (*find_rotations)(double position, const double* frequencies, float magnitude, const Rotations& rotations);
  // Writes only the elements that turn.
  void (*rotate)(RopeLayout layout, const Rotations& rotations, const float* head, float* output);
  void (*decode)(const CodedWeights& coded, std::span<float> weights);
  // Writes the keys of some values, among them the k highest of those above `floor`, and tells how many.
  int64_t (*find_candidates)(std::span<const float> values, int64_t first_index, int64_t k, RankKey floor,
                             RankKey* keys);
};

const RowKernels& row_kernels_for(Target target);

}  // namespace quern::cpu
