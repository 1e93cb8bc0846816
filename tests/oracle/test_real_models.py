"""Trained weights against transformers. The models are downloaded into the Hugging Face cache."""

import shutil

import pytest
from huggingface_hub import snapshot_download
from judging import assert_matches, through_f16, through_q8_0, transformers_logits
from transformers import AutoModelForCausalLM, AutoTokenizer

TEXT = "A quern is a pair of stones that grinds grain.\n\nIn 1850, 12,345 weren't  turned by hand: café, 石臼."
FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"]


@pytest.fixture(scope="module", params=["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def folder(name):
    try:
        return snapshot_download(name, allow_patterns=[*FILES, "model.safetensors"])
    except OSError as error:
        pytest.skip(f"{name} can't be downloaded: {error}")


@pytest.fixture(scope="module")
def tokens(folder):
    return AutoTokenizer.from_pretrained(folder).encode(TEXT)


def test_hub_name_opens_from_the_shared_cache(quern, name, folder, tokens, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert quern.tokenize(name, TEXT) == tokens
    assert_matches(quern, name, tokens, transformers_logits(folder, tokens, through_q8_0))


def test_converted_f16_file(quern, convert, folder, tokens, tmp_path):
    # Saving again drops the causal masks in GPT-2's file, which the converter refuses.
    saved = tmp_path / "saved"
    AutoModelForCausalLM.from_pretrained(folder).save_pretrained(saved)
    for file in FILES:
        shutil.copy(f"{folder}/{file}", saved)
    model = convert(saved, "f16")
    shutil.rmtree(saved)
    assert quern.tokenize(model, TEXT) == tokens
    assert_matches(quern, model, tokens, transformers_logits(folder, tokens, through_f16))
