#include "models/huggingface/layout.h"

#include <array>

#include "models/find_named.h"

namespace quern {
namespace {

using enum Rearrangement;

constexpr auto kLlamaSizes = std::to_array<ConfigKey>({
    {"max_position_embeddings", "context_length"},
    {"num_hidden_layers", "block_count"},
    {"hidden_size", "embedding_length"},
    {"intermediate_size", "feed_forward_length"},
    {"num_attention_heads", "attention.head_count"},
    {"num_key_value_heads", "attention.head_count_kv"},
    {"head_dim", "attention.key_length"},
    {"head_dim", "attention.value_length"},
    {"vocab_size", "vocab_size"},
});

constexpr auto kLlamaRules = std::to_array<ConfigRule>({
    {"hidden_act", R"(["silu", "swish"])"},
    {"partial_rotary_factor", "[1]"},
});

constexpr auto kLlamaModules = std::to_array<ModuleName>({
    {"embed_tokens", "token_embd"},
    {"layers.{}.input_layernorm", "blk.{}.attn_norm"},
    {"layers.{}.self_attn.q_proj", "blk.{}.attn_q", kPairHalves},
    {"layers.{}.self_attn.k_proj", "blk.{}.attn_k", kPairHalves},
    {"layers.{}.self_attn.v_proj", "blk.{}.attn_v"},
    {"layers.{}.self_attn.q_norm", "blk.{}.attn_q_norm"},
    {"layers.{}.self_attn.k_norm", "blk.{}.attn_k_norm"},
    {"layers.{}.self_attn.rotary_emb", "", kDrop},
    {"layers.{}.self_attn.o_proj", "blk.{}.attn_output"},
    {"layers.{}.post_attention_layernorm", "blk.{}.ffn_norm"},
    {"layers.{}.mlp.gate_proj", "blk.{}.ffn_gate"},
    {"layers.{}.mlp.up_proj", "blk.{}.ffn_up"},
    {"layers.{}.mlp.down_proj", "blk.{}.ffn_down"},
    {"norm", "output_norm"},
    {"lm_head", "output"},
});

constexpr SourceLayout like_llama(std::string_view model_type, std::string_view defaults) {
  return {.model_type = model_type,
          .defaults = defaults,
          .sizes = kLlamaSizes,
          .norm_epsilon = {"rms_norm_eps", "attention.layer_norm_rms_epsilon"},
          .rules = kLlamaRules,
          .tensor_prefix = "model.",
          .modules = kLlamaModules};
}

constexpr auto kGpt2Sizes = std::to_array<ConfigKey>({
    {"n_positions", "context_length"},
    {"n_layer", "block_count"},
    {"n_embd", "embedding_length"},
    {"n_inner", "feed_forward_length"},
    {"n_head", "attention.head_count"},
    {"vocab_size", "vocab_size"},
});

constexpr auto kGpt2Rules = std::to_array<ConfigRule>({
    {"activation_function", R"(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"])"},
    {"scale_attn_weights", "[true]"},
    {"scale_attn_by_inverse_layer_idx", "[false]"},
});

constexpr auto kGpt2Modules = std::to_array<ModuleName>({
    {"wte", "token_embd"},
    {"wpe", "position_embd"},
    {"h.{}.ln_1", "blk.{}.attn_norm"},
    {"h.{}.attn", "", kDrop},  // the causal mask
    {"h.{}.attn.c_attn", "blk.{}.attn_qkv", kTranspose},
    {"h.{}.attn.c_proj", "blk.{}.attn_output", kTranspose},
    {"h.{}.ln_2", "blk.{}.ffn_norm"},
    {"h.{}.mlp.c_fc", "blk.{}.ffn_up", kTranspose},
    {"h.{}.mlp.c_proj", "blk.{}.ffn_down", kTranspose},
    {"ln_f", "output_norm"},
    {"lm_head", "output"},
});

constexpr std::array kLayouts = {
    like_llama("llama", R"({"max_position_embeddings": 2048, "rms_norm_eps": 1e-6})"),
    like_llama("qwen2", R"({"max_position_embeddings": 32768, "rms_norm_eps": 1e-6})"),
    like_llama("qwen3", R"({"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "head_dim": 128})"),
    SourceLayout{.model_type = "gpt2",
                 .defaults = R"({"n_positions": 1024, "layer_norm_epsilon": 1e-5, "tie_word_embeddings": true})",
                 .sizes = kGpt2Sizes,
                 .norm_epsilon = {"layer_norm_epsilon", "attention.layer_norm_epsilon"},
                 .rules = kGpt2Rules,
                 .tensor_prefix = "transformer.",
                 .modules = kGpt2Modules},
};

}  // namespace

const SourceLayout& find_source_layout(std::string_view model_type) {
  return find_named(kLayouts, &SourceLayout::model_type, model_type, "model_type");
}

}  // namespace quern
