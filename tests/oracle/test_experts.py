"""Mixtures of experts, with small random weights, against transformers."""

import gguf
import numpy as np
import pytest
import torch
from judging import assert_matches
from transformers import AutoConfig, AutoModelForCausalLM

TOKENS = np.random.default_rng(1).integers(0, 300, 70).tolist()
# Far more than float32 arithmetic moves a score, so both sides pick the same experts.
MARGIN = 1e-4

SHAPE = {
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
}
QWEN3_MOE = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 40, "norm_topk_prob": True}
MODELS = {
    "qwen3moe": ("qwen3_moe", QWEN3_MOE),
    "llama": ("mixtral", {"num_local_experts": 8, "num_experts_per_tok": 2}),
}


def layer_tensors(layer, architecture):
    attention, experts = layer.self_attn, layer.mlp.experts
    query, key = attention.q_proj.weight, attention.k_proj.weight
    if architecture == "llama":
        # Its files put the two elements that turn together side by side, and not half a head apart.
        halves = (-1, 2, attention.head_dim // 2)
        query, key = (rows.unflatten(0, halves).transpose(1, 2).flatten(0, 2) for rows in (query, key))
    else:
        yield from {"attn_q_norm": attention.q_norm.weight, "attn_k_norm": attention.k_norm.weight}.items()
    gate, up = experts.gate_up_proj.chunk(2, dim=1)
    yield from {
        "attn_norm": layer.input_layernorm.weight,
        "attn_q": query,
        "attn_k": key,
        "attn_v": attention.v_proj.weight,
        "attn_output": attention.o_proj.weight,
        "ffn_norm": layer.post_attention_layernorm.weight,
        "ffn_gate_inp": layer.mlp.gate.weight,
        "ffn_gate_exps": gate,
        "ffn_up_exps": up,
        "ffn_down_exps": experts.down_proj,
    }.items()


def write_gguf(model, architecture, path):
    config = model.config
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_expert_count(config.num_local_experts)
    writer.add_expert_used_count(config.num_experts_per_tok)
    if architecture == "qwen3moe":
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)

    body = model.model
    tensors = {"token_embd": body.embed_tokens.weight, "output_norm": body.norm.weight, "output": model.lm_head.weight}
    for index, layer in enumerate(body.layers):
        tensors |= {f"blk.{index}.{name}": weights for name, weights in layer_tensors(layer, architecture)}
    for name, weights in tensors.items():
        writer.add_tensor(f"{name}.weight", weights.detach().contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("architecture", MODELS)
@torch.no_grad()
def test_logits_are_transformers(quern, tmp_path, architecture):
    model_type, options = MODELS[architecture]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SHAPE | options)).eval()
    for name, weights in model.named_parameters():
        weights.normal_(mean=float("norm" in name), std=weights.shape[-1] ** -0.5)
    expected = model(torch.tensor([TOKENS]), output_router_logits=True)
    best = torch.cat(expected.router_logits).topk(model.config.num_experts_per_tok + 1).values
    assert (best[:, -2] - best[:, -1]).min() > MARGIN, "this seed has a near tie"

    write_gguf(model, architecture, tmp_path / "model.gguf")
    assert_matches(quern, tmp_path / "model.gguf", TOKENS, expected.logits[0].numpy())
