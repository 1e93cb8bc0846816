#include <fmt/core.h>
#include <fmt/ranges.h>

#include <cmath>
#include <limits>
#include <set>

#include "models/hyperparameters.h"
#include "models/load.h"
#include "quern/error.h"

namespace quern {
namespace {

// Hands out a file's tensors in the shapes asked for, and remembers which, so that none is ignored.
class Tensors {
 public:
  explicit Tensors(const ModelFile& file) : file_(file) {}

  [[nodiscard]] bool has(std::string_view name) const { return file_.tensors.contains(name); }

  [[nodiscard]] const StoredTensor& get(std::string_view name) const {
    const auto found = file_.tensors.find(name);
    if (found == file_.tensors.end()) throw Error(fmt::format("tensor {} is missing", name));
    return found->second;
  }

  Matrix matrix(const std::string& name, int64_t rows, int64_t columns) {
    const StoredTensor& tensor = take(name, {columns, rows});
    return {.format = tensor.format, .rows = rows, .columns = columns, .data = tensor.data.data()};
  }

  // The rows of `count` matrices, one after another.
  Matrix stack(const std::string& name, int64_t count, int64_t rows, int64_t columns) {
    const StoredTensor& tensor = take(name, {columns, rows, count});
    return {.format = tensor.format, .rows = count * rows, .columns = columns, .data = tensor.data.data()};
  }

  std::vector<float> vector(const std::string& name, int64_t length) {
    const StoredTensor& tensor = take(name, {length});
    std::vector<float> values(length);
    dequantize(tensor.format, tensor.data.data(), values);
    return values;
  }

  std::vector<float> vector_if_present(const std::string& name, int64_t length) {
    return has(name) ? vector(name, length) : std::vector<float>();
  }

  Projection projection(const std::string& name, int64_t rows, int64_t columns) {
    return {matrix(name + ".weight", rows, columns), vector_if_present(name + ".bias", rows)};
  }

  void refuse_untaken() const {
    for (const auto& [name, tensor] : file_.tensors) {
      if (!taken_.contains(name)) {
        throw Error(
            fmt::format("tensor {} has no place in this architecture, and ignoring it could change the results", name));
      }
    }
  }

 private:
  const StoredTensor& take(const std::string& name, const std::vector<int64_t>& expected) {
    const StoredTensor& tensor = get(name);
    // Trailing dimensions of 1 mean nothing, and writers keep or drop them.
    const auto trimmed = [](std::vector<int64_t> shape) {
      while (!shape.empty() && shape.back() == 1) shape.pop_back();
      return shape;
    };
    if (trimmed(tensor.shape) != trimmed(expected)) {
      throw Error(
          fmt::format("tensor {} has shape {}, but the model's settings call for {}", name, tensor.shape, expected));
    }
    taken_.insert(name);
    return tensor;
  }

  const ModelFile& file_;
  std::set<std::string> taken_;
};

Projection row_range(const Projection& whole, int64_t first, int64_t rows) {
  Projection part{.weights = whole.weights};
  part.weights.rows = rows;
  part.weights.data = whole.weights.row(first);
  if (!whole.bias.empty()) part.bias.assign(whole.bias.begin() + first, whole.bias.begin() + first + rows);
  return part;
}

class PlanBuilder {
 public:
  explicit PlanBuilder(const ModelFile& file)
      : file_(file),
        tensors_(file),
        architecture_(find_architecture(file.metadata.get<std::string>("general.architecture"))),
        model_(read_hyperparameters(file.metadata, architecture_)) {}

  PlannedModel build() {
    Plan plan{.token_embedding = tensors_.matrix("token_embd.weight", vocabulary(), model_.width),
              .storage = file_.storage};
    if (!architecture_.rope) {
      plan.position_embedding = tensors_.matrix("position_embd.weight", model_.context, model_.width);
    }
    const Rope rope = architecture_.rope ? Rope{*architecture_.rope, rope_frequencies()} : Rope{};
    for (int layer = 0; layer < model_.layers; ++layer) {
      const std::string block = fmt::format("blk.{}.", layer);
      plan.steps.emplace_back(attention(block, rope));
      plan.steps.push_back(model_.experts > 0 ? Step(mixture(block)) : Step(feed_forward(block)));
    }
    plan.output_norm = norm("output_norm", architecture_.norm, model_.width);
    plan.output = tensors_.has("output.weight") ? tensors_.projection("output", plan.token_embedding.rows, model_.width)
                                                : Projection{.weights = plan.token_embedding};
    tensors_.refuse_untaken();
    return {std::move(plan), model_.context};
  }

 private:
  [[nodiscard]] int64_t vocabulary() const {
    const auto* tokens = file_.metadata.find<std::vector<std::string>>("tokenizer.ggml.tokens");
    const int64_t size = tokens != nullptr ? std::ssize(*tokens) : tensors_.get("token_embd.weight").shape.back();
    if (size > std::numeric_limits<int>::max())
      throw Error(fmt::format("a vocabulary of {} tokens is too large", size));
    return size;
  }

  std::vector<double> rope_frequencies() {
    const std::vector<float> factors = tensors_.vector_if_present("rope_freqs.weight", model_.rope_pairs);
    std::vector<double> frequencies;
    for (int pair = 0; pair < model_.rope_pairs; ++pair) {
      const float factor = factors.empty() ? 1 : factors[pair];
      if (!(factor > 0))
        throw Error(fmt::format("tensor rope_freqs.weight holds {}, but factors are positive", factor));
      frequencies.push_back(model_.rope_frequency(pair) / factor);
    }
    return frequencies;
  }

  Norm norm(const std::string& name, NormKind kind, int length) {
    Norm result{.kind = kind, .epsilon = model_.norm_epsilon, .gain = tensors_.vector(name + ".weight", length)};
    if (kind == NormKind::kLayer) result.bias = tensors_.vector_if_present(name + ".bias", length);
    return result;
  }

  AttentionStep attention(const std::string& block, const Rope& rope) {
    const int64_t queries = int64_t{model_.heads} * model_.head_size;
    const int64_t keys = int64_t{model_.kv_heads} * model_.head_size;
    AttentionStep step{.norm = norm(block + "attn_norm", architecture_.norm, model_.width),
                       .rope = rope,
                       .heads = model_.heads,
                       .kv_heads = model_.kv_heads,
                       .head_size = model_.head_size,
                       .score_scale = static_cast<float>(1 / std::sqrt(model_.head_size))};
    if (tensors_.has(block + "attn_qkv.weight")) {
      const Projection fused = tensors_.projection(block + "attn_qkv", queries + 2 * keys, model_.width);
      step.query = row_range(fused, 0, queries);
      step.key = row_range(fused, queries, keys);
      step.value = row_range(fused, queries + keys, keys);
    } else {
      step.query = tensors_.projection(block + "attn_q", queries, model_.width);
      step.key = tensors_.projection(block + "attn_k", keys, model_.width);
      step.value = tensors_.projection(block + "attn_v", keys, model_.width);
    }
    step.output = tensors_.projection(block + "attn_output", model_.width, queries);
    if (architecture_.head_norms) {
      step.query_norm = norm(block + "attn_q_norm", NormKind::kRms, model_.head_size);
      step.key_norm = norm(block + "attn_k_norm", NormKind::kRms, model_.head_size);
    }
    return step;
  }

  FeedForwardStep feed_forward(const std::string& block) {
    FeedForwardStep step{.norm = norm(block + "ffn_norm", architecture_.norm, model_.width),
                         .up = tensors_.projection(block + "ffn_up", model_.feed_forward, model_.width),
                         .down = tensors_.projection(block + "ffn_down", model_.width, model_.feed_forward),
                         .activation = architecture_.activation};
    if (architecture_.gated) step.gate = tensors_.projection(block + "ffn_gate", model_.feed_forward, model_.width);
    return step;
  }

  ExpertStep mixture(const std::string& block) {
    const int experts = model_.experts, width = model_.width, hidden = model_.feed_forward;
    return {.norm = norm(block + "ffn_norm", architecture_.norm, width),
            .router = {tensors_.matrix(block + "ffn_gate_inp.weight", experts, width)},
            .gate = tensors_.stack(block + "ffn_gate_exps.weight", experts, hidden, width),
            .up = tensors_.stack(block + "ffn_up_exps.weight", experts, hidden, width),
            .down = tensors_.stack(block + "ffn_down_exps.weight", experts, width, hidden),
            .used = model_.used_experts,
            .activation = architecture_.activation};
  }

  const ModelFile& file_;
  Tensors tensors_;
  const Architecture& architecture_;
  Hyperparameters model_;
};

}  // namespace

PlannedModel build_plan(const ModelFile& file) {
  if (file.tensors.empty()) throw Error("the file holds no weights: it is only a vocabulary");
  const auto type = file.metadata.get_or<std::string>("general.type", "model");
  if (type != "model") throw Error(fmt::format("the file's general.type is {:?}: it is not a whole model", type));
  return PlanBuilder(file).build();
}

}  // namespace quern
