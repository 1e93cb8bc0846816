#include <cmath>

#include "gguf/file_testing.h"
#include "models/load.h"
#include "models/tiny_repository.h"

namespace quern {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using Files = std::map<std::string, std::string>;

ModelFile open_files(const Files& files) {
  ScratchFolder folder;
  for (const auto& [name, contents] : files) folder.write(name, contents);
  return open_model(folder.path());
}

ModelFile load(const TinyRepository& repository) { return open_files(repository.files()); }

std::string refusal(const TinyRepository& repository) {
  return error_of([&] { build_plan(load(repository)); });
}

// The refusal once `name` has these contents, or is gone if there are none.
std::string refusal_with(const std::string& name, const std::string& contents, const TinyRepository& repository = {}) {
  Files files = repository.files();
  files[name] = contents;
  if (contents.empty()) files.erase(name);
  return error_of([&] { open_files(files); });
}

// Where each row was in the source, counted from 1.
std::vector<float> source_rows(const StoredTensor& tensor) {
  const int64_t columns = tensor.shape.size() > 1 ? tensor.shape[0] : 1;
  std::vector<float> weights(columns * tensor.shape.back()), rows;
  dequantize(tensor.format, tensor.data.data(), weights);
  for (size_t end = columns; end <= weights.size(); end += columns) rows.push_back(weights[end - 1] / 127);
  return rows;
}

TEST(Safetensors, QuantizesMatricesWhoseRowsAreWholeBlocks) {
  for (const bool sharded : {false, true}) {
    const Plan plan = build_plan(load({.sharded = sharded})).plan;
    const auto& step = std::get<FeedForwardStep>(plan.steps.at(1));
    EXPECT_EQ(plan.token_embedding.format, Q8_0::kFormat);
    EXPECT_EQ(step.up.weights.format, Q8_0::kFormat);
    EXPECT_EQ(step.down.weights.format, F32::kFormat);
    EXPECT_EQ(step.norm.gain.at(31), 127 * 32);
  }
}

TEST(Safetensors, InterleavesQueryAndKeyHalvesForLlamaOnly) {
  const ModelFile llama = load({.extra_tensors = {{"model.layers.0.self_attn.k_proj.bias", {4}}}});
  EXPECT_THAT(source_rows(llama.tensors.at("blk.0.attn_q.weight")), ElementsAre(1, 3, 2, 4, 5, 7, 6, 8));
  EXPECT_THAT(source_rows(llama.tensors.at("blk.0.attn_k.bias")), ElementsAre(1, 3, 2, 4));
  EXPECT_THAT(source_rows(llama.tensors.at("blk.0.attn_v.weight")), ElementsAre(1, 2, 3, 4));
  const ModelFile qwen = load({.config = R"({"model_type": "qwen2"})"});
  EXPECT_THAT(source_rows(qwen.tensors.at("blk.0.attn_k.weight")), ElementsAre(1, 2, 3, 4));
}

TEST(Safetensors, TransposesGpt2Projections) {
  Files files = TinyRepository{.config = R"({"model_type": "gpt2", "n_embd": 32, "n_head": 2, "n_layer": 1})"}.files();
  const std::string header = R"({"h.0.mlp.c_fc.weight": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]},
                                 "h.0.attn.bias": {"dtype": "BOOL", "shape": [1, 1, 1, 1], "data_offsets": [24, 25]}})";
  files["model.safetensors"] =
      bytes_of<uint64_t>(header.size()) + header + bytes_of(std::array<float, 6>{1, 2, 3, 4, 5, 6}) + '\1';
  const ModelFile model = open_files(files);
  ASSERT_EQ(model.tensors.size(), 1);
  std::array<float, 6> weights{};
  dequantize(F32::kFormat, model.tensors.at("blk.0.ffn_up.weight").data.data(), weights);
  EXPECT_THAT(weights, ElementsAre(1, 4, 2, 5, 3, 6));
}

TEST(Safetensors, KeepsOneCopyOfTiedEmbeddings) {
  EXPECT_FALSE(load({.extra_tensors = {{"lm_head.weight", {6, 32}}}}).tensors.contains("output.weight"));
  EXPECT_THAT(refusal({.config = R"({"tie_word_embeddings": false})"}), HasSubstr("lm_head.weight is missing"));
}

TEST(Safetensors, RefusesBadTensors) {
  const auto with = [](const std::string& change) {
    return refusal({.header = R"({"model.norm.weight": )" + change + "}"});
  };
  EXPECT_THAT(with(R"({"shape": [33]})"), HasSubstr("wrong for F32 of shape [33]"));
  EXPECT_THAT(with(R"({"shape": [4611686018427387904, 4, 32]})"), HasSubstr("wrong for F32"));
  EXPECT_THAT(with(R"({"shape": [1e300]})"), HasSubstr("not a list of integers"));
  EXPECT_THAT(with(R"({"shape": [2, 4, 4]})"), HasSubstr("its shape is [2, 4, 4]"));
  EXPECT_THAT(with(R"({"data_offsets": [8, 4]})"), HasSubstr("impossible offsets"));
  EXPECT_THAT(with(R"({"data_offsets": [0, 256], "shape": [64]})"), HasSubstr("overlap"));
  EXPECT_THAT(with(R"({"dtype": "I32"})"), AllOf(HasSubstr("model.norm.weight"), HasSubstr("I32")));
  EXPECT_THAT(with(R"({"dtype": null})"), AllOf(HasSubstr("model.safetensors"), HasSubstr("dtype")));
  EXPECT_THAT(refusal({.extra_tensors = {{"model.layers.0.mlp.router.weight", {2, 32}}}}),
              HasSubstr("mlp.router.weight"));
  EXPECT_THAT(refusal({.extra_tensors = {{"model", {1}}}}), HasSubstr("no place"));
}

TEST(Safetensors, RefusesBadFiles) {
  const std::string whole = TinyRepository().files()["model.safetensors"];
  for (const size_t size : {size_t{4}, size_t{100}, whole.size() - 1}) {
    EXPECT_THAT(refusal_with("model.safetensors", whole.substr(0, size)), HasSubstr("cut off"));
  }
  const size_t first_weight = whole.find(bytes_of(127.0F));
  EXPECT_THAT(refusal_with("model.safetensors", std::string(whole).replace(first_weight, 4, bytes_of(NAN))),
              AllOf(HasSubstr("embed_tokens"), HasSubstr("nan")));
  EXPECT_THAT(refusal_with("model.safetensors", "version https://git-lfs.github.com/spec/v1"), HasSubstr("Git LFS"));
  EXPECT_THAT(refusal_with("model.safetensors", ""), HasSubstr("has no model.safetensors"));
  EXPECT_THAT(refusal_with("layer.safetensors", "", {.sharded = true}), HasSubstr("has no layer.safetensors"));
  EXPECT_THAT(refusal_with("model.safetensors.index.json", R"({"weight_map": {"a": "../b"}})", {.sharded = true}),
              HasSubstr("not a plain file name"));
  EXPECT_THAT(refusal_with("config.json", "{"), HasSubstr("config.json"));
  EXPECT_THAT(refusal_with("config.json", R"({"a":)" + std::string(100000, '[') + std::string(100000, ']') + "}"),
              HasSubstr("nests deeper"));
}

TEST(Config, RefusesByNameWhatItWouldGetWrong) {
  for (const auto& [config, cause] :
       Files{{R"({"model_type": "mamba"})", "mamba"},
             {R"({"rope_scaling": {"type": "yarn", "factor": 4}})", "yarn"},
             {R"({"rope_parameters": {"rope_type": "dynamic"}})", "dynamic"},
             {R"({"hidden_act": "relu"})", "hidden_act"},
             {R"({"model_type": "qwen3_moe", "num_experts": 8})", "experts only from GGUF"},
             {R"({"hidden_size": -1})", "hidden_size"},
             {R"({"vocab_size": 2000000000})", "vocab_size"},
             {R"({"quantization_config": {"bits": 4}})", "quantization_config"},
             {R"({"sliding_window": 4, "layer_types": ["sliding_attention"]})", "sliding_window"},
             {R"({"sliding_window": 4, "use_sliding_window": true, "max_window_layers": 0})", "sliding_window"}}) {
    EXPECT_THAT(refusal({.config = config}), HasSubstr(cause));
  }
  EXPECT_EQ(refusal({.config = R"({"sliding_window": 4, "use_sliding_window": false, "max_window_layers": 0})"}),
            "no error");
}

TEST(Config, ReadsRopeInBothSpellings) {
  for (const char* config : {R"({"rope_theta": 100, "rope_scaling": {"type": "linear", "factor": 2}})",
                             R"({"rope_parameters": {"rope_theta": 100, "rope_type": "linear", "factor": 2}})"}) {
    const Plan plan = build_plan(load({.config = config})).plan;
    EXPECT_THAT(std::get<AttentionStep>(plan.steps[0]).rope.frequencies, ElementsAre(0.5, testing::DoubleEq(0.05)));
  }
}

TEST(TokenizerJson, BecomesGgufKeys) {
  const Metadata metadata =
      load({.tokenizer = R"({"normalizer": {"type": "NFC"}, "post_processor": {"type": "TemplateProcessing",
                                     "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]}})",
            .tokenizer_config = R"({"eos_token": {"content": "ab"}, "chat_template": "T"})"})
          .metadata;
  using Strings = std::vector<std::string>;
  const Metadata::Entries expected = {{"ggml.model", "gpt2"},
                                      {"ggml.pre", "gpt-2"},
                                      {"ggml.merges", Strings{"a b"}},
                                      {"ggml.tokens", Strings{"a", "b", "ab", "<s>", "<think>", "[PAD5]"}},
                                      {"ggml.token_type", std::vector<int64_t>{1, 1, 1, 3, 4, 5}},
                                      {"ggml.normalizer.nfc", true},
                                      {"ggml.add_bos_token", true},
                                      {"ggml.bos_token_id", 3},
                                      {"ggml.eos_token_id", 2},
                                      {"chat_template", "T"}};
  for (const auto& [key, value] : expected) EXPECT_EQ(metadata.entries().at("tokenizer." + key), value) << key;
}

TEST(TokenizerJson, ByteFallbackIsSentencePiece) {
  const Metadata metadata = load({.tokenizer = R"({"model": {"byte_fallback": true, "vocab": {"<0x0A>": 5}},
      "pre_tokenizer": {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": "never", "split": false}})"})
                                .metadata;
  EXPECT_EQ(metadata.get<std::string>("tokenizer.ggml.model"), "llama");
  EXPECT_FALSE(metadata.get<bool>("tokenizer.ggml.add_space_prefix"));
  EXPECT_EQ(metadata.get<std::vector<int64_t>>("tokenizer.ggml.token_type").back(), 6);
  EXPECT_THAT(metadata.get<std::vector<double>>("tokenizer.ggml.scores"), ElementsAre(-1, -1, 0, -1, -1, -1));
}

TEST(TokenizerJson, RefusesWhatGgufCannotDescribe) {
  for (const auto& [tokenizer, cause] :
       Files{{R"({"pre_tokenizer": {"type": "Whitespace"}})", "Whitespace"},
             {R"({"pre_tokenizer": {"add_prefix_space": true}})", "add_prefix_space"},
             {R"({"model": {"ignore_merges": true}})", "ignore_merges"},
             {R"({"normalizer": {"type": "NFKC"}})", "NFKC"},
             {R"({"model": {"type": "Unigram"}})", "Unigram"},
             {R"({"model": {"vocab": {"c": 6}}})", "vocab_size is 6"},
             {R"({"added_tokens": [{"id": 3, "content": "x", "rstrip": true}]})", "rstrip"}}) {
    EXPECT_THAT(refusal({.tokenizer = tokenizer}), AllOf(HasSubstr("tokenizer.json"), HasSubstr(cause)));
  }
}

}  // namespace
}  // namespace quern
