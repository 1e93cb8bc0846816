#include <array>
#include <cmath>
#include <deque>
#include <numeric>

#include "gguf/file_testing.h"
#include "models/load.h"

namespace quern {
namespace {

using testing::AllOf;
using testing::DoubleEq;
using testing::ElementsAre;
using testing::HasSubstr;

// One layer of width 8, with two query heads of 4 and one key head. Each tensor counts up from 1.
class BuildPlan : public testing::Test {
 protected:
  BuildPlan() { start("llama"); }

  void start(const std::string& architecture) {
    file_ = {};
    architecture_ = architecture;
    file_.metadata.set("general.architecture", architecture);
    for (const auto& [key, value] : std::map<std::string, int64_t>{{"context_length", 16},
                                                                   {"block_count", 1},
                                                                   {"embedding_length", 8},
                                                                   {"feed_forward_length", 12},
                                                                   {"attention.head_count", 2},
                                                                   {"attention.head_count_kv", 1}}) {
      set(key, value);
    }
    add("token_embd.weight", {8, 5});
    for (const char* name : {"output_norm.weight", "blk.0.attn_norm.weight", "blk.0.ffn_norm.weight"}) add(name, {8});
    add("blk.0.attn_output.weight", {8, 8});
    add("blk.0.ffn_up.weight", {8, 12});
    add("blk.0.ffn_down.weight", {12, 8});
    if (architecture == "gpt2") {
      set("attention.layer_norm_epsilon", 0.25);
      add("position_embd.weight", {8, 16});
      add("blk.0.attn_qkv.weight", {8, 16});
      return;
    }
    set("attention.layer_norm_rms_epsilon", 0.5);
    add("blk.0.attn_q.weight", {8, 8});
    add("blk.0.attn_k.weight", {8, 4});
    add("blk.0.attn_v.weight", {8, 4});
    add("blk.0.ffn_gate.weight", {8, 12});
  }

  // Two of three experts, each with 6 hidden values.
  void start_with_experts(const std::string& architecture) {
    start(architecture);
    set("expert_count", 3);
    set("expert_used_count", 2);
    set(architecture == "llama" ? "feed_forward_length" : "expert_feed_forward_length", 6);
    for (const std::string role : {"gate", "up", "down"}) {
      file_.tensors.erase("blk.0.ffn_" + role + ".weight");
      add("blk.0.ffn_" + role + "_exps.weight", {role == "down" ? 6 : 8, role == "down" ? 8 : 6, 3});
    }
    add("blk.0.ffn_gate_inp.weight", {8, 3});
    if (architecture == "llama") return;
    for (const char* name : {"blk.0.attn_q_norm.weight", "blk.0.attn_k_norm.weight"}) add(name, {4});
  }

  void set(const std::string& key, Metadata::Value value) {
    file_.metadata.set(architecture_ + "." + key, std::move(value));
  }

  void add(const std::string& name, const std::vector<int64_t>& shape) {
    auto& values = values_.emplace_back(std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies()));
    std::iota(values.begin(), values.end(), 1.0F);
    file_.tensors[name] = {F32::kFormat, shape, std::as_bytes(std::span(values))};
  }

  Plan plan() { return build_plan(file_).plan; }
  AttentionStep attention() { return std::get<AttentionStep>(plan().steps.at(0)); }
  std::string refusal() {
    return error_of([&] { plan(); });
  }

  ModelFile file_;

 private:
  std::string architecture_;
  std::deque<std::vector<float>> values_;
};

TEST_F(BuildPlan, TiesTheOutputUnlessTheFileHasOne) {
  EXPECT_EQ(build_plan(file_).trained_context, 16);
  EXPECT_EQ(plan().output.weights.data, plan().token_embedding.data);
  add("output.weight", {8, 5});
  EXPECT_EQ(plan().output.weights.data, file_.tensors["output.weight"].data.data());
}

TEST_F(BuildPlan, DividesFrequenciesByFactorsAndLinearScaling) {
  EXPECT_EQ(attention().rope.layout, RopeLayout::kAdjacent);
  EXPECT_THAT(attention().rope.frequencies, ElementsAre(1, DoubleEq(0.01)));
  add("rope_freqs.weight", {2});
  EXPECT_THAT(attention().rope.frequencies, ElementsAre(1, DoubleEq(0.005)));
  set("rope.scaling.factor", 4.0);
  EXPECT_THAT(attention().rope.frequencies, ElementsAre(0.25, DoubleEq(0.00125)));
  set("rope.scaling.type", std::string("none"));
  EXPECT_THAT(attention().rope.frequencies, ElementsAre(1, DoubleEq(0.005)));
}

TEST_F(BuildPlan, TakesBiasesWhereTheFileHasThem) {
  add("blk.0.attn_k.bias", {4});
  EXPECT_THAT(attention().key.bias, ElementsAre(1, 2, 3, 4));
  EXPECT_TRUE(attention().query.bias.empty());
}

TEST_F(BuildPlan, Qwen3NormalizesHeads) {
  start("qwen3");
  EXPECT_THAT(refusal(), HasSubstr("blk.0.attn_q_norm.weight is missing"));
  add("blk.0.attn_q_norm.weight", {4});
  add("blk.0.attn_k_norm.weight", {4});
  EXPECT_EQ(attention().rope.layout, RopeLayout::kHalfSplit);
  EXPECT_THAT(attention().key_norm.value_or(Norm{}).gain, ElementsAre(1, 2, 3, 4));
}

TEST_F(BuildPlan, SplitsAFusedProjectionByRows) {
  start("gpt2");
  add("blk.0.attn_qkv.bias", {16});
  const AttentionStep step = attention();
  EXPECT_EQ(step.key.weights.data, step.query.weights.data + step.query.weights.bytes());
  EXPECT_EQ(step.value.weights.data, step.key.weights.data + step.key.weights.bytes());
  EXPECT_EQ(step.value.weights.rows, 4);
  EXPECT_THAT(step.value.bias, ElementsAre(13, 14, 15, 16));
  EXPECT_EQ(step.norm.kind, NormKind::kLayer);
  EXPECT_TRUE(step.rope.frequencies.empty());
  EXPECT_TRUE(plan().position_embedding);
}

TEST_F(BuildPlan, ChecksTheShapeOfEveryTensor) {
  for (const std::string architecture : {"llama", "gpt2", "qwen3moe"}) {
    architecture == "qwen3moe" ? start_with_experts(architecture) : start(architecture);
    file_.metadata.set("tokenizer.ggml.tokens", std::vector<std::string>(5));
    for (auto& [name, tensor] : file_.tensors) {
      for (int64_t& length : tensor.shape) {
        --length;
        EXPECT_THAT(refusal(), HasSubstr(name + " has shape"));
        ++length;
      }
    }
  }
}

TEST_F(BuildPlan, RefusesSettingsThatItWouldGetWrong) {
  const std::vector<std::pair<std::string, Metadata::Value>> cases = {{"rope.scaling.type", std::string("yarn")},
                                                                      {"rope.scaling.attn_factor", 1.2},
                                                                      {"rope.scaling.factor", -1.0},
                                                                      {"rope.freq_base", NAN},
                                                                      {"rope.dimension_count", 3},
                                                                      {"rope.dimension_count", 6},
                                                                      {"attention.sliding_window", 8},
                                                                      {"attention.causal", false},
                                                                      {"attention.head_count", 0},
                                                                      {"attention.head_count_kv", 3},
                                                                      {"attention.head_count", std::vector<int64_t>{2}},
                                                                      {"attention.value_length", 2},
                                                                      {"expert_used_count", 2},
                                                                      {"block_count", int64_t{1} << 40},
                                                                      {"logit_scale", 0.5}};
  for (const auto& [key, value] : cases) {
    start("llama");
    set(key, value);
    EXPECT_THAT(refusal(), HasSubstr("llama." + key));
  }
}

TEST_F(BuildPlan, StacksTheRowsOfExperts) {
  for (const char* architecture : {"llama", "qwen3moe"}) {
    start_with_experts(architecture);
    set("expert_weights_scale", 1.0);
    set("expert_gating_func", 1);
    const auto step = std::get<ExpertStep>(plan().steps.at(1));
    EXPECT_THAT((std::array{step.used, step.experts()}), ElementsAre(2, 3));
    EXPECT_THAT((std::array{step.gate.rows, step.up.rows, step.down.rows}), ElementsAre(18, 18, 24));
    EXPECT_EQ(step.gate.data, file_.tensors["blk.0.ffn_gate_exps.weight"].data.data());
    EXPECT_EQ(step.up.data, file_.tensors["blk.0.ffn_up_exps.weight"].data.data());
  }
}

TEST_F(BuildPlan, RefusesExpertsThatItWouldGetWrong) {
  const std::vector<std::pair<std::string, Metadata::Value>> cases = {
      {"expert_count", 0},       {"expert_count", 1025},         {"expert_used_count", 0},
      {"expert_used_count", 4},  {"expert_shared_count", 1},     {"expert_shared_feed_forward_length", 6},
      {"expert_gating_func", 2}, {"expert_weights_norm", false}, {"expert_weights_scale", 2.5},
      {"expert_group_count", 3}};
  for (const auto& [key, value] : cases) {
    start_with_experts("qwen3moe");
    set(key, value);
    EXPECT_THAT(refusal(), HasSubstr("qwen3moe." + key));
  }
  for (const std::string name :
       {"ffn_gate_inp.bias", "exp_probs_b.bias", "ffn_up_exps.bias", "ffn_up_exps.scale", "ffn_up_shexp.weight"}) {
    start_with_experts("llama");
    add("blk.0." + name, {3});
    EXPECT_THAT(refusal(), HasSubstr(name + " has no place"));
  }
  start_with_experts("qwen3");
  EXPECT_THAT(refusal(), HasSubstr("qwen3.expert_count"));
}

TEST_F(BuildPlan, AcceptsFeaturesThatAreSwitchedOff) {
  set("attention.sliding_window", 16);
  set("expert_count", 0);
  set("rope.scaling.factor", 0.0);
  EXPECT_EQ(refusal(), "no error");
}

TEST_F(BuildPlan, RefusesALeftoverTensor) {
  add("blk.0.attn_q_norm.weight", {4});
  EXPECT_THAT(refusal(), HasSubstr("blk.0.attn_q_norm.weight has no place"));
}

TEST_F(BuildPlan, NamesWhatIsNotASupportedModel) {
  start("mamba");
  EXPECT_THAT(refusal(), AllOf(HasSubstr("\"mamba\""), HasSubstr("llama, qwen2")));
  file_.metadata.set("general.type", std::string("adapter"));
  EXPECT_THAT(refusal(), HasSubstr("adapter"));
  file_.tensors.clear();
  EXPECT_THAT(refusal(), HasSubstr("only a vocabulary"));
}

}  // namespace
}  // namespace quern
