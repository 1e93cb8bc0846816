#include "models/tiny_repository.h"

#include <nlohmann/json.hpp>

namespace quern {
namespace {

using Shapes = std::map<std::string, std::vector<int64_t>>;
using nlohmann::json;

std::string patched(json contents, const std::string& patch) {
  contents.merge_patch(json::parse(patch));
  return contents.dump();
}

std::string safetensors(const Shapes& shapes, const std::string& patch) {
  json table = {{"__metadata__", {{"format", "pt"}}}};
  std::vector<float> data;
  for (const auto& [name, shape] : shapes) {
    const size_t start = data.size();
    for (int64_t row = 1; row <= shape[0]; ++row)
      data.insert(data.end(), shape.size() > 1 ? shape[1] : 1, 127.0F * row);
    table[name] = {{"dtype", "F32"}, {"shape", shape}, {"data_offsets", {start * 4, data.size() * 4}}};
  }
  std::string header = patched(table, patch);
  if (header.size() % 2 == 0) header += ' ';  // real files leave the data unaligned too
  const uint64_t size = header.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof size) + header +
         std::string(reinterpret_cast<const char*>(data.data()), data.size() * 4);
}

}  // namespace

std::map<std::string, std::string> TinyRepository::files() const {
  std::map<std::string, std::string> files;
  files["config.json"] = patched(json::parse(R"({"model_type": "llama", "hidden_size": 32, "intermediate_size": 6,
      "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 4, "vocab_size": 6,
      "tie_word_embeddings": true, "eos_token_id": [3, 4]})"),
                                 config);
  files["tokenizer.json"] = patched(json::parse(R"({"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
      "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]},
      "added_tokens": [{"id": 3, "content": "<s>", "special": true}, {"id": 4, "content": "<think>"}]})"),
                                    tokenizer);
  if (tokenizer_config != "{}") files["tokenizer_config.json"] = tokenizer_config;

  Shapes outer = extra_tensors;
  outer.insert({{"model.embed_tokens.weight", {6, 32}}, {"model.norm.weight", {32}}});
  Shapes layer;
  for (const auto& [name, shape] : Shapes{{"input_layernorm", {32}},
                                          {"post_attention_layernorm", {32}},
                                          {"self_attn.q_proj", {8, 32}},
                                          {"self_attn.k_proj", {4, 32}},
                                          {"self_attn.v_proj", {4, 32}},
                                          {"self_attn.o_proj", {32, 8}},
                                          {"mlp.gate_proj", {6, 32}},
                                          {"mlp.up_proj", {6, 32}},
                                          {"mlp.down_proj", {32, 6}}}) {
    layer["model.layers.0." + name + ".weight"] = shape;
  }
  if (!sharded) {
    outer.merge(layer);
    files["model.safetensors"] = safetensors(outer, header);
    return files;
  }
  json index;
  for (const auto& [file, shapes] : {std::pair("outer.safetensors", outer), std::pair("layer.safetensors", layer)}) {
    files[file] = safetensors(shapes, header);
    for (const auto& [name, shape] : shapes) index["weight_map"][name] = file;
  }
  files["model.safetensors.index.json"] = index.dump();
  return files;
}

}  // namespace quern
