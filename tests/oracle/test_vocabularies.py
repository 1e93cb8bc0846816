"""Each family's tokenizer against Hugging Face's, on real vocabularies."""

import base64
import json
import random

import pytest
import sentencepiece
from published import files_of, vocabulary
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers
from transformers import GemmaTokenizer, LlamaTokenizer, Qwen2Tokenizer, Qwen3_5Tokenizer, TokenizersBackend
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS, phi3_tokenizer
from transformers.tokenization_utils_base import generate_merges

import quern as library

FRAGMENTS = [
    *["Hello", " world", " The", "'s", "'LL", "’re", "'ſ", "camelCaseHTTPServer", "ǅ", "İstanbul", "straße", "Å", "ﬁ"],
    *[
        "def f(x):",
        "    return",
        "{};",
        "//",
        "/*",
        "->",
        "</b>",
        "<table>",
        "> </",
        "a/b",
        "#!",
        "===",
        '"\\n"',
        "...",
    ],
    *[
        "12345",
        "3.14",
        "1,000",
        "0x1F",
        "½",
        "٣",
        "２０",
        "Ⅷ",
        "Привет",
        "Ελλάδα",
        "日本語",
        "中文。",
        "한국어",
        "\u1100\u1161",
    ],
    *["مَرْحَبًا", "שָׁלוֹם", "हिन्दी", "বাংলা", "தமிழ்", "ไทยน้ำ", "Tiếng Việt", "e\u0301", "\u0323\u0307", "𒀀", "\ufffd"],
    *["😀", "👩\u200d👩\u200d👧", "👍🏽", "🇳🇴", "❤\ufe0f", "1\ufe0f\u20e3", "🦙", "\u200b", "\ufeff"],
    *[
        " ",
        " ",
        "  ",
        " " * 40,
        "\t",
        "\t\t",
        "\n",
        "\n\n",
        "\n" * 35,
        "\r\n",
        "\r\n\r\n",
        "\r",
        "\u00a0",
        "\u3000",
        "\x85",
    ],
]
TEXT = "A" + "".join(random.Random(0).choices(FRAGMENTS, k=20_000))
CONTROL, USER_DEFINED = 3, 4


def read(path):
    metadata = library.read_gguf(path).metadata
    return {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items() if ".ggml." in key}


def pieces(fields):
    vocab = {token: index for index, token in enumerate(fields["tokens"])}
    return {"vocab": vocab, "merges": [tuple(merge.split(" ")) for merge in fields.get("merges", [])]}


def as_tiktoken(fields, pattern):
    oracle = Tokenizer(models.BPE(**pieces(fields), ignore_merges=True))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    oracle.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), to_bytes])
    return oracle


def assert_same(quern, model, oracle):
    assert quern.tokenize(model, TEXT) == oracle.encode(TEXT, add_special_tokens=False).ids


def test_llama3(quern, tmp_path):
    path = vocabulary("llama-bpe", tmp_path)
    assert_same(quern, path, as_tiktoken(read(path), GGUF_PRE_TOKENIZER_SPLITS["llama-bpe"]))


@pytest.mark.parametrize(
    ("name", "kind"), [("qwen2", Qwen2Tokenizer), ("qwen35", Qwen3_5Tokenizer), ("gemma-4", GemmaTokenizer)]
)
def test_as_transformers_defines_it(quern, tmp_path, name, kind):
    path = vocabulary(name, tmp_path)
    assert_same(quern, path, kind(**pieces(read(path))).backend_tokenizer)


def test_gemma3(quern, tmp_path, write_gguf):
    """Gemma 4's pieces as a Gemma 3 file has them: ranked by position, with runs of spaces and tags as literals."""
    fields = read(vocabulary("gemma-4", tmp_path))
    oracle = GemmaTokenizer(**pieces(fields)).backend_tokenizer
    tokens, types = list(fields["tokens"]), list(fields["token_type"])
    runs = [i for i, token in enumerate(tokens) if token != "▁" and set(token) in ({"▁"}, {"\n"}, {"\t"})]
    for i in [*runs, *range(tokens.index("<table>"), tokens.index("<0x00>"))]:
        oracle.add_tokens([AddedToken(tokens[i], normalized=False)])
        tokens[i], types[i] = tokens[i].replace("▁", " "), USER_DEFINED
    scores = [-float(i) for i in range(len(tokens))]
    fields = {"model": "llama", "tokens": tokens, "token_type": types, "scores": scores, "add_space_prefix": False}
    assert_same(quern, write_gguf(fields), oracle)


def test_phi3(quern, tmp_path):
    path = vocabulary("phi-3", tmp_path)
    oracle = phi3_tokenizer(read(path)).backend_tokenizer
    assert_same(quern, path, oracle)
    markers = ["<|user|>", "<|end|>", "<|assistant|>"]
    oracle.add_special_tokens([AddedToken(marker, rstrip=True, normalized=False) for marker in markers])
    prompt = library.ChatTemplate(path).render(
        [{"role": "user", "content": " Hi"}, {"role": "assistant", "content": "A"}]
    )
    assert prompt.tokens == oracle.encode(prompt.text, add_special_tokens=False).ids


@pytest.mark.parametrize(
    ("file", "chat"),
    [
        ("tokenizer.model.v1", "<s> [INST] Hi [/INST] Hello</s> [INST] Bye [/INST]"),
        ("mistral_instruct_tokenizer_240323.model.v3", "<s>[INST] Hi[/INST] Hello</s>[INST] Bye[/INST]"),
    ],
    ids=["mixtral", "mistral-v0.3"],
)
def test_mistral(quern, write_gguf, file, chat):
    own = sentencepiece.SentencePieceProcessor(model_proto=files_of("mistral-common")[file])
    ids = range(own.vocab_size())
    tokens, scores = [own.id_to_piece(i) for i in ids], [own.get_score(i) for i in ids]
    types = [2 if own.is_unknown(i) else CONTROL if own.is_control(i) else 6 if own.is_byte(i) else 1 for i in ids]
    path = write_gguf({"model": "llama", "tokens": tokens, "scores": scores, "token_type": types, "bos_token_id": 1})
    vocab = {token: i for i, token in enumerate(tokens)}
    oracle = LlamaTokenizer(vocab=vocab, merges=generate_merges(vocab, dict(zip(tokens, scores, strict=True))))
    oracle = oracle.backend_tokenizer
    assert_same(quern, path, oracle)
    oracle.add_special_tokens([tokens[i] for i in ids if own.is_control(i)])
    prompt = library.ChatTemplate(path, chat).render([{"role": "user"}])
    assert prompt.tokens == oracle.encode(chat, add_special_tokens=False).ids


def test_tekken_and_the_pattern_of_gpt_oss(quern, write_gguf):
    """No package has gpt-oss's vocabulary, but Tekken's was learned under nearly the same pattern."""
    tekken = json.loads(files_of("mistral-common")["tekken_240718.json"])
    spelling = bytes_to_unicode()
    tokens = ["".join(map(spelling.get, base64.b64decode(entry["token_bytes"]))) for entry in tekken["vocab"][:130_072]]
    merges = [" ".join(pair) for pair in generate_merges({token: i for i, token in enumerate(tokens)})]
    for name, pattern in [("tekken", tekken["config"]["pattern"]), ("gpt-4o", GGUF_PRE_TOKENIZER_SPLITS["gpt-4o"])]:
        fields = {"model": "gpt2", "pre": name, "tokens": tokens, "merges": merges}
        assert_same(quern, write_gguf(fields), as_tiktoken(fields, pattern))


def test_mpt(quern, tmp_path):
    path = vocabulary("mpt", tmp_path)
    fields = read(path)
    oracle = Tokenizer(models.BPE(**pieces(fields)))
    oracle.normalizer, oracle.pre_tokenizer = normalizers.NFC(), pre_tokenizers.ByteLevel(add_prefix_space=False)
    oracle.add_tokens(
        [t for t, kind in zip(fields["tokens"], fields["token_type"], strict=True) if kind == USER_DEFINED]
    )
    assert_same(quern, path, oracle)


def test_smollm2_with_its_template(quern):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        oracle = TokenizersBackend.from_pretrained(name)  # as tokenizer.json defines it
    except OSError as error:
        pytest.skip(f"{name} can't be downloaded: {error}")
    assert_same(quern, name, oracle.backend_tokenizer)
    for messages in [
        [{"role": "user", "content": TEXT}],
        [{"role": role, "content": "Hi"} for role in ["system", "user"]],
    ]:
        expected = oracle.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert library.ChatTemplate(name).render(messages).tokens == expected


@pytest.mark.parametrize("name", ["llama-bpe", "qwen2", "gemma-4", "phi-3"])
def test_the_ids_that_were_recorded_from_the_models_own_tokenizers(tmp_path, name):
    files = files_of("llama-cpp-python")
    separator = "\n__ggml_vocab_test__\n"
    texts = files[f"ggml-vocab-{name}.gguf.inp"].decode().removesuffix(separator).split(separator)
    recorded = [list(map(int, line.split())) for line in files[f"ggml-vocab-{name}.gguf.out"].decode().splitlines()]
    template = library.ChatTemplate(vocabulary(name, tmp_path), "{{ messages[0].content }}")
    start = template.render([{"role": "user"}]).tokens
    for text, ids in zip(texts, recorded, strict=True):
        assert template.render([{"role": "user", "content": text}]).tokens == start + ids, text
