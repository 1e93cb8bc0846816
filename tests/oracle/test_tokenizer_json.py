"""The byte-level tokenizers that transformers defines are recognized, and give the same ids."""

import inspect
import json

import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers
from transformers import GPT2Tokenizer, Qwen2Tokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter

TEXT = "THEY'RE grinding 1234567 grains,\n\n  (they're ground)...\r\n\tby 12 querns; café cafe\u0301 石臼  "


def llama3(ignore_merges):
    pattern = inspect.signature(TikTokenConverter).parameters["pattern"].default
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    split = pre_tokenizers.Split(Regex(pattern), behavior="isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    return tokenizer


TOKENIZERS = {
    "gpt-2": lambda: GPT2Tokenizer().backend_tokenizer,
    "qwen2": lambda: Qwen2Tokenizer().backend_tokenizer,
    "llama-bpe": lambda: llama3(ignore_merges=True),
    "smaug-bpe": lambda: llama3(ignore_merges=False),
}


@pytest.mark.parametrize("name", TOKENIZERS)
def test_same_ids(quern, tmp_path, name):
    tokenizer = TOKENIZERS[name]()
    # Trained on the text itself, each word becomes one token, so any other split shows in the ids.
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    config = {"model_type": "gpt2", "n_layer": 1, "n_embd": 64, "n_head": 1, "vocab_size": 512}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert quern.tokenize(tmp_path, TEXT) == Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(TEXT).ids
