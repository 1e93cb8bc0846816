// Every format, shape and feature that a plan can have.
#include <fmt/core.h>

#include <algorithm>
#include <iterator>

#include "selftest/plans/trial.h"
#include "selftest/random_plan.h"

namespace quern::test {
namespace {

struct Case {
  // By default a prefill, a decode after it, and a decode after that.
  Case(std::string name, PlanShape shape, std::vector<int> pieces = {19, 1, 1})
      : name(std::move(name)), shape(std::move(shape)), pieces(std::move(pieces)) {}

  std::string name;
  PlanShape shape;
  std::vector<int> pieces;  // the tokens of each step
  CacheType cache_type = CacheType::kF16;
};

void PrintTo(const Case& test, std::ostream* out) { *out << test.name; }

// The formats whose blocks divide a row of this length.
std::vector<Format> formats_for(int columns) {
  std::vector<Format> formats;
  for (const FormatInfo& info : all_formats()) {
    if (columns % info.block_weights == 0) formats.push_back(info.format);
  }
  return formats;
}

std::vector<Case> format_cases() {
  std::vector<Case> cases;
  std::vector<Format> mixed = formats_for(256);
  for (const FormatInfo& info : all_formats()) {
    cases.push_back({fmt::format("all_{}", info.name), {.formats = {info.format}}});
    cases.push_back({fmt::format("tied_{}", info.name), {.formats = {info.format}, .layers = 0, .tied = true}});
    // All ten matrices differ, and over these cases each format takes each role.
    cases.push_back({fmt::format("mixed_from_{}", info.name), {.formats = mixed, .positions = 21}});
    std::rotate(mixed.begin(), mixed.begin() + 1, mixed.end());
  }
  return cases;
}

// A gate and an up matrix of unlike formats, with enough tokens for any kernel of prefill.
std::vector<Case> gate_cases() {
  const std::span<const FormatInfo> formats = all_formats();
  std::vector<Case> cases;
  for (size_t i = 0; i < formats.size(); i += 3) {
    const FormatInfo &gate = formats[i], &up = formats[(i + formats.size() / 2) % formats.size()];
    PlanShape shape{
        .formats = std::vector(9, F16::kFormat), .vocabulary = 101, .heads = 1, .kv_heads = 1, .hidden = 352};
    shape.formats[5] = gate.format, shape.formats[6] = up.format;
    cases.push_back({fmt::format("gate_{}_up_{}", gate.name, up.name), shape, {140, 5, 1}});
  }
  return cases;
}

// A lone product has the tightest tolerance.
std::vector<Case> product_cases() {
  std::vector<Case> cases;
  for (const int columns : {32, 48, 96, 192, 576, 2304}) {
    for (const Format format : formats_for(columns)) {
      cases.push_back({fmt::format("{}_by_{}", format_info(format).name, columns),
                       {.formats = {format}, .width = columns, .vocabulary = 131, .layers = 0},
                       {9, 8, 1}});
    }
  }
  for (const Format format : {F16::kFormat, Q8_0::kFormat, Q6_K::kFormat}) {
    cases.push_back({fmt::format("{}_3_rows", format_info(format).name),
                     {.formats = {format}, .vocabulary = 3, .layers = 0},
                     {2, 1}});
  }
  return cases;
}

std::vector<Case> shape_cases() {
  const Format q4_0 = Q4_0::kFormat;
  const Format q8_0 = Q8_0::kFormat;
  const Format q4_k = Q4_K::kFormat;
  const Format q6_k = Q6_K::kFormat;
  return {
      {"width_96", {.formats = formats_for(96), .width = 96, .heads = 1, .kv_heads = 1, .hidden = 160}},
      {"width_192", {.formats = {q4_0}, .width = 192, .heads = 3, .kv_heads = 1, .hidden = 96}},
      {"width_576", {.formats = {q8_0}, .width = 576, .heads = 9, .kv_heads = 3, .hidden = 1536, .tied = true}},
      {"width_2304", {.formats = {q4_k, q4_k, q4_k, q6_k}, .width = 2304, .hidden = 768}, {9, 1}},
      {"width_8192", {.formats = {q4_k}, .width = 8192, .vocabulary = 67, .kv_heads = 1, .hidden = 256}, {3, 1}},
      {"hidden_14336", {.formats = {q4_k}, .hidden = 14336}, {5, 1}},
      {"hidden_65600", {.formats = {q4_0}, .width = 32, .hidden = 65600}, {2, 1}},
      {"vocabulary_65601", {.formats = {q8_0}, .width = 64, .vocabulary = 65601, .hidden = 64}, {2, 1}},
      {"many_tiles", {.formats = {q4_k, q6_k, q4_k}, .width = 512, .heads = 8, .hidden = 1280}, {270, 1}},
      {"five_layers", {.width = 128, .layers = 5, .hidden = 256}, {70, 1, 1}},
  };
}

std::vector<Case> feature_cases() {
  constexpr auto kLayer = NormKind::kLayer;
  constexpr auto kHalfSplit = RopeLayout::kHalfSplit;
  constexpr auto kGelu = Activation::kGelu;
  return {
      {"layer_norm", {.norm = kLayer}},
      {"biases", {.biases = true}},
      {"layer_norm_with_biases", {.norm = kLayer, .biases = true}},
      {"head_norms", {.head_norms = true}},
      {"half_split_rope", {.rope = kHalfSplit}},
      {"partial_adjacent_rope", {.rotated_share = 0.25}},
      {"partial_half_split_rope", {.head_size = 80, .rope = kHalfSplit, .rotated_share = 0.25}},
      {"no_rope", {.rotated_share = 0}},
      {"position_embedding", {.positions = 72}, {67, 4, 1}},
      {"gated_gelu", {.activation = kGelu}},
      {"plain_silu", {.gated = false}},
      {"plain_gelu", {.gated = false, .activation = kGelu}},
      {"mixed_formats_in_narrow_heads",
       {.formats = {Q8_0::kFormat, or_q4_0(Q4_1::kFormat), F16::kFormat}, .heads = 2, .kv_heads = 1, .head_size = 48}},
      {"like_qwen2", {.formats = {or_q4_0(Q5_K::kFormat)}, .layers = 2, .biases = true, .rope = kHalfSplit}},
      {"like_qwen3", {.layers = 2, .head_size = 128, .head_norms = true, .rope = kHalfSplit, .tied = true}},
      {"like_gpt2",
       {.formats = {Q8_0::kFormat},
        .layers = 2,
        .kv_heads = 4,
        .norm = kLayer,
        .biases = true,
        .rotated_share = 0,
        .positions = 21,
        .gated = false,
        .activation = kGelu,
        .tied = true}},
  };
}

std::vector<Case> head_cases() {
  std::vector<Case> cases;
  for (const int head_size : {64, 80, 128}) {
    for (const int group : {1, 3, 4, 7, 20}) {
      cases.push_back({fmt::format("head_size_{}_group_{}", head_size, group),
                       {.width = 64, .heads = 2 * group, .head_size = head_size, .hidden = 64},
                       {61, 6, 1}});
    }
  }
  return cases;
}

std::vector<Case> length_cases() {
  const auto small = [](int head_size) {
    return PlanShape{.width = 64, .vocabulary = 101, .heads = 2, .kv_heads = 1, .head_size = head_size, .hidden = 64};
  };
  std::vector<Case> cases = {
      {"decode_from_the_start", small(64), {1, 1, 1}},
      {"decode_across_a_page", small(128), {62, 1, 1, 1, 1}},
      {"prefill_in_chunks", small(64), {5, 59, 64, 2, 1, 130, 37}},
      {"context_1540", small(128), {1023, 1, 1, 480, 34, 1}},
      {"context_2200", small(64), {2047, 1, 1, 150, 1}},
  };
  for (const int tokens : {2, 3, 8, 16, 17, 33, 64, 65, 128, 129, 257, 300}) {
    PlanShape shape = small(tokens % 2 == 0 ? 64 : 128);
    if (tokens % 2 == 1) shape.formats = {or_q4_0(Q4_1::kFormat)};
    cases.push_back({fmt::format("prefill_{}", tokens), shape, {tokens, 1}});
  }
  return cases;
}

std::vector<Case> cache_cases() {
  std::vector<Case> cases;
  for (const int head_size : {48, 64, 80, 128}) {
    const PlanShape shape{.width = 64,
                          .heads = 3,
                          .kv_heads = 1,
                          .head_size = head_size,
                          .hidden = 64,
                          .rope = head_size == 64 ? RopeLayout::kAdjacent : RopeLayout::kHalfSplit};
    cases.emplace_back(fmt::format("q8_0_cache_{}", head_size), shape, std::vector{1, 61, 1, 1, 1, 3 * head_size, 1});
    cases.back().cache_type = CacheType::kQ8_0;
  }
  return cases;
}

std::vector<Case> all_cases() {
  std::vector<Case> cases;
  for (const auto more :
       {product_cases, format_cases, gate_cases, feature_cases, head_cases, length_cases, shape_cases, cache_cases}) {
    std::ranges::move(more(), std::back_inserter(cases));
  }
  return cases;
}

class PlanShapes : public DeviceTest, public testing::WithParamInterface<Case> {};

TEST_P(PlanShapes, Match) {
  RandomWeights random(settings().seed + 1);
  Trial(random_plan(GetParam().shape, random), device_, {.kv_pages = 64, .cache_type = GetParam().cache_type})
      .run(GetParam().pieces);
}

INSTANTIATE_TEST_SUITE_P(, PlanShapes, testing::ValuesIn(all_cases()), testing::PrintToStringParamName());

}  // namespace
}  // namespace quern::test
