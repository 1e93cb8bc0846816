"""The program under test, and small models that are written here."""

import itertools
import os
import platform
from pathlib import Path

import gguf
import numpy as np
import pytest

WIDTH = 512
SPECIALS = ["<unk>", "<s>", "</s>"]
VOCABULARY = len(SPECIALS) + 256
EOS = 2
BYTEWISE = {
    "model": "llama",
    "tokens": SPECIALS + [f"<0x{byte:02X}>" for byte in range(256)],
    "token_type": [2, 3, 3] + [6] * 256,
    "scores": [0.0] * VOCABULARY,
    "add_space_prefix": False,
    "bos_token_id": 1,
    "eos_token_id": EOS,
}


@pytest.fixture(scope="session")
def binary():
    return os.environ.get("QUERN", str(Path(__file__).parents[1] / "build/bin/quern"))


@pytest.fixture(scope="session")
def cuda():
    import torch  # slow, and most tests do without

    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return "cuda"


@pytest.fixture(scope="session")
def metal_emulator():
    """Where it can run, `make test` builds it, and a program without it fails."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("the Metal emulator runs only on x86-64 Linux")
    return "metal-emulator"


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"


@pytest.fixture(scope="session")
def write_gguf(tmp_path_factory):
    """Writes a file with the given tokenizer.ggml.* values, and with a one-layer Llama if it has tensors."""

    def write(tokenizer, tensors=None, template=None):
        path = tmp_path_factory.mktemp("models") / "modèle one.gguf"
        writer = gguf.GGUFWriter(path, "llama")
        for key, value in tokenizer.items():
            writer.add_key_value(f"tokenizer.ggml.{key}", value, gguf.GGUFValueType.get_type(value))
        if template:
            writer.add_chat_template(template)
        if tensors:
            writer.add_block_count(1)
            writer.add_context_length(256)
            writer.add_embedding_length(WIDTH)
            writer.add_feed_forward_length(WIDTH)
            writer.add_head_count(8)
            writer.add_layer_norm_rms_eps(1e-5)
            for name, values in tensors.items():
                writer.add_tensor(f"{name}.weight", values.astype(np.float16 if values.ndim == 2 else np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    return write


@pytest.fixture(scope="session")
def write_llama(write_gguf):
    """Writes a random model whose tokens are BOS, EOS and bytes: byte b has the id b + 3."""

    def write(seed=0, layer_scale=0.05, tokenizer=None, template=None, **replaced):
        random = np.random.default_rng(seed)
        matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
        tensors = {f"blk.0.{name}": random.normal(0, layer_scale, (WIDTH, WIDTH)) for name in matrices}
        tensors |= {name: random.normal(0, 0.05, (VOCABULARY, WIDTH)) for name in ["token_embd", "output"]}
        tensors |= {name: np.ones(WIDTH) for name in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"]}
        return write_gguf(BYTEWISE if tokenizer is None else tokenizer, tensors | replaced, template)

    return write


@pytest.fixture(scope="session")
def model(write_llama):
    return write_llama()


def scripted_weights():
    """Follow a byte by the next one in its script, and anything else by EOS."""
    following = np.full(VOCABULARY, EOS)
    for script in [b"abcd", b"xx", b"e\xe2\x82\xac\xff\xf0", b"t{r}s"]:
        for byte, next_byte in itertools.pairwise(script):
            following[byte + len(SPECIALS)] = next_byte + len(SPECIALS)
    output = np.zeros((VOCABULARY, WIDTH))
    output[following, np.arange(VOCABULARY)] = 1
    return {"layer_scale": 0, "token_embd": np.eye(VOCABULARY, WIDTH), "output": output}


@pytest.fixture(scope="session")
def scripted_model(write_llama):
    return write_llama(**scripted_weights())


@pytest.fixture(scope="session")
def chat_model(write_llama):
    """The scripted model, whose reply goes on from the last message. Its braces are <think> and </think>."""
    tokens, types = list(BYTEWISE["tokens"]), list(BYTEWISE["token_type"])
    for byte, marker in [(b"{", "<think>"), (b"}", "</think>")]:
        tokens[ord(byte) + len(SPECIALS)], types[ord(byte) + len(SPECIALS)] = marker, 4
    template = (
        "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token if m.role != 'user' }}{% endfor %}"
        "{{ 't' if enable_thinking }}{{ ending }}"
    )
    tokenizer = BYTEWISE | {"tokens": tokens, "token_type": types}
    return write_llama(**scripted_weights(), tokenizer=tokenizer, template=template)


@pytest.fixture(scope="session")
def nan_model(write_llama):
    return write_llama(output=np.full((VOCABULARY, WIDTH), np.nan))
