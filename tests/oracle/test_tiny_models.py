"""Each architecture and option, with small random weights, against transformers."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import torch
from judging import assert_matches, through_q8_0, transformers_logits
from transformers import AutoConfig, AutoModelForCausalLM, LlamaTokenizer

VOCABULARY = 500
TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, 70).tolist()
PROSE = (Path(__file__).resolve().parents[2] / "LICENSE").read_text()

SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
# With this base and context, some pairs are unscaled, some are fully scaled and some lie between.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 5000.0, "factor": 4.0}
MODELS = {
    "llama3": ("llama", torch.bfloat16, {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}),
    "llama-linear": ("llama", torch.float16, {"rope_parameters": LINEAR_ROPE, "intermediate_size": 100}),
    "llama-biases": ("llama", torch.float32, {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "qwen2": ("qwen2", torch.bfloat16, {}),
    "qwen3": ("qwen3", torch.bfloat16, {"head_dim": 32, "tie_word_embeddings": True}),
}


@pytest.fixture(scope="module")
def tokenizer_folder(tmp_path_factory):
    """A SentencePiece model, which is also the kind that the converter takes without knowing it."""
    folder = tmp_path_factory.mktemp("tokenizer")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.splitlines()),
        model_prefix=folder / "tokenizer",
        model_type="bpe",
        vocab_size=VOCABULARY,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    LlamaTokenizer.from_pretrained(folder).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory, tokenizer_folder):
    model_type, number_type, options = MODELS[request.param]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SHAPE | options))
    # The usual start has zero biases, unit gains and nearly uniform attention, which would hide mistakes.
    for name, weights in model.named_parameters():
        torch.nn.init.normal_(weights, mean=float("norm" in name), std=weights.shape[-1] ** -0.5)
    folder = tmp_path_factory.mktemp(request.param)
    model.to(number_type).save_pretrained(folder, max_shard_size="100KB")
    assert (folder / "model.safetensors.index.json").exists()
    return shutil.copytree(tokenizer_folder, folder, dirs_exist_ok=True)


def test_sharded_safetensors(quern, folder):
    assert_matches(quern, folder, TOKENS, transformers_logits(folder, TOKENS, through_q8_0))


def test_converted_file(quern, convert, folder):
    assert_matches(quern, convert(folder, "f32"), TOKENS, transformers_logits(folder, TOKENS))


def test_tokenizer_json_gives_sentencepieces_ids(quern, tokenizer_folder, tmp_path):
    shutil.copy(tokenizer_folder / "tokenizer.json", tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **SHAPE}))
    text = PROSE[::-1] + PROSE + " café  石臼"
    expected = sentencepiece.SentencePieceProcessor(str(tokenizer_folder / "tokenizer.model")).encode(text)
    assert quern.tokenize(tmp_path, text) == expected
