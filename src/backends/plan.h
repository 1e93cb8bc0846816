// A model as a backend sees it: a list of fused steps over one residual stream. Whoever builds a plan has
// checked that its shapes agree.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "formats/formats.h"
#include "quern/operations.h"

namespace quern {

// A row-major matrix of whole blocks, as in the file, aligned as the format's struct is.
struct Matrix {
  Format format{};
  int64_t rows = 0;
  int64_t columns = 0;
  const std::byte* data = nullptr;

  [[nodiscard]] size_t row_bytes() const { return format_info(format).bytes(columns); }
  [[nodiscard]] size_t bytes() const { return static_cast<size_t>(rows) * row_bytes(); }
  [[nodiscard]] const std::byte* row(int64_t index) const { return data + static_cast<size_t>(index) * row_bytes(); }
};

// y = weights x + bias
struct Projection {
  Matrix weights;
  std::vector<float> bias;  // empty for none
};

enum class NormKind { kRms, kLayer };

struct Norm {
  NormKind kind = NormKind::kRms;
  float epsilon = 0;
  std::vector<float> gain;
  std::vector<float> bias;  // only a layer norm has one, and may leave it empty
};

// Turns pair i of each query and key head by position * frequencies[i] radians. Other elements stay as they are.
struct Rope {
  RopeLayout layout = RopeLayout::kAdjacent;
  std::vector<double> frequencies;  // empty for no rotation
};

// x += output(causal_attention(rope(query_norm(query(n))), rope(key_norm(key(n))), value(n))), with n = norm(x).
struct AttentionStep {
  Norm norm;
  Projection query, key, value, output;
  std::optional<Norm> query_norm, key_norm;  // RMS, over each head
  Rope rope;
  int heads = 0;
  int kv_heads = 0;  // query head h uses key and value head h / (heads / kv_heads)
  int head_size = 0;
  float score_scale = 0;
};

enum class Activation { kSilu, kGelu /* the tanh form */ };

// x += down(activation(gate(n)) * up(n)), or down(activation(up(n))) without a gate, with n = norm(x).
struct FeedForwardStep {
  Norm norm;
  std::optional<Projection> gate;
  Projection up, down;
  Activation activation = Activation::kSilu;
};

// x += the weighted sum of down[e](activation(gate[e](n)) * up[e](n)), with n = norm(x), over the `used` experts e that
// have the highest router(n). Ties go to the lowest e, and the weights are the softmax of those scores.
struct ExpertStep {
  Norm norm;
  Projection router;
  Matrix gate, up, down;  // each has all rows of one expert, then those of the next
  int used = 0;
  Activation activation = Activation::kSilu;

  [[nodiscard]] int experts() const { return static_cast<int>(router.weights.rows); }
};

using Step = std::variant<AttentionStep, FeedForwardStep, ExpertStep>;

struct Plan {
  Matrix token_embedding;
  std::optional<Matrix> position_embedding;  // its row for the position is added to the token's
  std::vector<Step> steps;
  Norm output_norm;
  Projection output;                    // tied embeddings share their data pointer with token_embedding
  std::shared_ptr<const void> storage;  // keeps the matrices' data alive

  [[nodiscard]] int width() const { return static_cast<int>(token_embedding.columns); }
  [[nodiscard]] int vocabulary() const { return static_cast<int>(output.weights.rows); }
};

}  // namespace quern
