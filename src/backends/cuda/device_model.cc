#include "backends/cuda/device_model.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "backends/cuda/decode/decode.h"
#include "backends/cuda/products/wide_product.h"
#include "backends/cuda/tiles/pack.h"

namespace quern::cuda {
namespace {

// Hidden units have no useful bound. This takes prefill up to 2 million, and still resolves 2e-6.
constexpr float kHiddenScale = 0x1p-5F;
constexpr int kRopeRotations = kMaxHeadSize / 2;

float largest_magnitude(const std::vector<float>& values) {
  float largest = 0;
  for (const float value : values) largest = std::max(largest, std::abs(value));
  return largest;
}

// No normalized value exceeds the square root of the width, so this scale can't overflow f16.
float scale_for(const Norm& norm) {
  const float bound =
      std::sqrt(static_cast<float>(norm.gain.size())) * largest_magnitude(norm.gain) + largest_magnitude(norm.bias);
  return std::ldexp(1.F, 14 - std::clamp(std::ilogb(bound), -60, 127));
}

class ModelBuilder {
 public:
  ModelBuilder(const ExecutorOptions& options, const Queue& queue, Arena& arena)
      : options_(options), arena_(arena), packer_(arena), multiprocessors_(queue.multiprocessors()) {}

  DeviceModel build(const Plan& plan) {
    for (const Step& step : plan.steps) std::visit([&](const auto& one) { add(one); }, step);
    add_normed(plan.output_norm, {&plan.output}, Epilogue::kStore);
    const bool is_tied =
        plan.output.weights.data == plan.token_embedding.data && plan.output.weights.rows == plan.token_embedding.rows;
    model_.embeddings = {is_tied ? model_.output().matrix : pack_table(plan.token_embedding),
                         plan.position_embedding ? pack_table(*plan.position_embedding) : PackedMatrix{},
                         arena_.upload(frequencies_)};
    model_.rotations = static_cast<int>(frequencies_.size());
    model_.cache_type = options_.cache_type;
    model_.vocabulary = plan.vocabulary();
    return std::move(model_);
  }

 private:
  void add(const AttentionStep& step) {
    add_normed(step.norm, {&step.query, &step.key, &step.value}, Epilogue::kStore);
    const PackedMatrix heads = model_.stages.back().product.matrix;
    const Attention attention{
        .cache = arena_.zeros<std::byte>(options_.kv_pages *
                                         cache_page_bytes(options_.cache_type, step.kv_heads, step.head_size)),
        .cache_type = options_.cache_type,
        .query_norm = upload(step.query_norm),
        .key_norm = upload(step.key_norm),
        .heads = step.heads,
        .kv_heads = step.kv_heads,
        .head_size = step.head_size,
        .padded_head_size = padded_head_size(step.head_size),
        .key_start = heads.parts[1].first_row_tile * kTileRows,
        .value_start = heads.parts[2].first_row_tile * kTileRows,
        .rope_start = find_or_add(step.rope),
        .split_pairs = step.rope.layout == RopeLayout::kHalfSplit ? static_cast<int>(step.rope.frequencies.size()) : 0,
        .log2_scale = step.score_scale * std::numbers::log2e_v<float>};
    model_.stages.push_back({.is_attention = true, .attention = attention});
    add_product({.matrix = packer_.pack({&step.output}, Epilogue::kAccumulate),
                 .columns = step.heads * step.head_size,
                 .input_scale = 1,  // a mean of f16 values
                 .epilogue = Epilogue::kAccumulate});
  }

  void add(const FeedForwardStep& step) { add_feed_forward(step, {}); }

  void add(const ExpertStep& step) {
    model_.has_experts = true;
    add_normed(step.norm, {&step.router}, Epilogue::kStore);
    add_feed_forward({step.norm, Projection{step.gate}, {step.up}, {step.down}, step.activation},
                     {step.experts(), step.used});
  }

  void add_feed_forward(const FeedForwardStep& step, Routing routing) {
    const bool gates_later = step.gate && step.gate->weights.format != step.up.weights.format;
    if (step.gate) {
      add_normed(step.norm, {&*step.gate, &step.up}, gates_later ? Epilogue::kGateLater : Epilogue::kGate,
                 step.activation, routing);
    } else {
      add_normed(step.norm, {&step.up}, Epilogue::kActivate, step.activation);
    }
    const PackedMatrix down = packer_.pack({&step.down}, Epilogue::kAccumulate, std::max(1, routing.experts));
    // The padding counts as input: decode relies on every block's results being awaited (relay.cuh).
    add_product({.matrix = down,
                 .columns = down.column_tiles * kTileColumns,
                 .input_scale = kHiddenScale,
                 .epilogue = Epilogue::kAccumulate,
                 .activation = step.activation,
                 .gates_input = gates_later,
                 .routing = routing});
  }

  void add_normed(const Norm& norm, const std::vector<const Projection*>& projections, Epilogue epilogue,
                  Activation activation = {}, Routing routing = {}) {
    add_product({.matrix = packer_.pack(projections, epilogue, std::max(1, routing.experts)),
                 .norm = upload(norm),
                 .columns = static_cast<int>(norm.gain.size()),
                 .input_scale = scale_for(norm),
                 .epilogue = epilogue,
                 .activation = activation,
                 .routing = routing});
  }

  void add_product(Product product) {
    product.splits = product.is_routed() ? 1 : quickest_splits(product.matrix, 1, multiprocessors_);
    model_.stages.push_back({.is_attention = false, .product = product});
  }

  PackedMatrix pack_table(const Matrix& table) {
    const Projection projection{table};
    return packer_.pack({&projection}, Epilogue::kStore);
  }

  DeviceNorm upload(const Norm& norm) {
    const size_t padded = round_up(norm.gain.size(), kTileColumns);
    return {arena_.upload(norm.gain, padded), arena_.upload(norm.bias, padded), norm.kind, norm.epsilon};
  }

  HeadNorm upload(const std::optional<Norm>& norm) {
    return norm ? HeadNorm{upload(*norm).gain, norm->epsilon} : HeadNorm{};
  }

  // Steps with the same frequencies share a token's rotations. A frequency of 0 leaves a pair as it is.
  int find_or_add(const Rope& rope) {
    std::vector<double> padded = rope.frequencies;
    padded.resize(kRopeRotations);
    int start = 0;
    for (; start < std::ssize(frequencies_); start += kRopeRotations) {
      if (std::equal(padded.begin(), padded.end(), frequencies_.begin() + start)) return start;
    }
    frequencies_.insert(frequencies_.end(), padded.begin(), padded.end());
    return start;
  }

  ExecutorOptions options_;
  Arena& arena_;
  Packer packer_;
  int multiprocessors_;
  DeviceModel model_{};
  std::vector<double> frequencies_;
};

}  // namespace

std::optional<std::string> plan_obstacle(const Plan& plan) {
  if (plan.width() % 4 != 0)
    return fmt::format("its kernels need a width that is a multiple of 4, not {}", plan.width());
  int stages = 1;
  for (const Step& step : plan.steps) {
    const auto* attention = std::get_if<AttentionStep>(&step);
    stages += std::holds_alternative<FeedForwardStep>(step) ? 2 : 3;
    if (const auto* mixture = std::get_if<ExpertStep>(&step);
        mixture != nullptr && (mixture->experts() > kMaxRoutedExperts || mixture->used > kMaxUsedExperts)) {
      return fmt::format("its kernels use at most {} of {} experts, not {} of {}", kMaxUsedExperts, kMaxRoutedExperts,
                         mixture->used, mixture->experts());
    }
    if (attention != nullptr && (attention->head_size > kMaxHeadSize || attention->head_size % 4 != 0)) {
      return fmt::format("its kernels need a head size that is a multiple of 4 up to {}, not {}", kMaxHeadSize,
                         attention->head_size);
    }
  }
  if (stages > kMaxStages)
    return fmt::format("its kernels run at most {} stages, and the model has {}", kMaxStages, stages);
  return std::nullopt;
}

DeviceModel upload_model(const Plan& plan, const ExecutorOptions& options, const Queue& queue, Arena& arena) {
  return ModelBuilder(options, queue, arena).build(plan);
}

}  // namespace quern::cuda
