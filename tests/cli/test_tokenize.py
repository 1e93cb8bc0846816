"""Compares with Hugging Face's tokenizers and with SentencePiece, on vocabularies that they train here."""

import io
import json
import random

import pytest
import sentencepiece
import tokenizers
from tokenizers import pre_tokenizers

FRAGMENTS = [
    *["Hello", " world", "'s", "'LL", "camelCaseHTTP", "def f(x):", "{};", "//", "12345", "3.14", "½", "٣"],
    *["Привет", "日本語", "한국어", "مرحبا", "हिन्दी", "e\u0301", "😀", "👩\u200d👩\u200d👧", "▁"],
    *[" ", "  ", "\t", "\n", "\r\n", "\u00a0", "\u3000", "\u180e", "\x85", "\x1c", "<s>"],
]


def mixed_text(seed, fragments):
    return "".join(random.Random(seed).choices(FRAGMENTS, k=fragments))


TRAINING_TEXTS = [mixed_text(seed, 50) for seed in range(100)]
TEXT = mixed_text(1000, 5000) + "unseen: ไทย"


@pytest.mark.parametrize(("name", "first_steps"), [("gpt-2", []), ("smollm", [pre_tokenizers.Digits(True)])])
def test_byte_level_bpe_equals_hugging_face(quern, write_gguf, name, first_steps):
    oracle = tokenizers.Tokenizer(tokenizers.models.BPE())
    # Merges that were trained across words show any cut that is made in the wrong place.
    oracle.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=2000, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    oracle.train_from_iterator(TRAINING_TEXTS, trainer)
    oracle.pre_tokenizer = pre_tokenizers.Sequence([*first_steps, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    trained = json.loads(oracle.to_str())["model"]
    tokens = sorted(trained["vocab"], key=trained["vocab"].get)
    merges = [" ".join(pair) for pair in trained["merges"]]
    vocabulary = write_gguf({"model": "gpt2", "pre": name, "tokens": tokens, "merges": merges})
    assert json.loads(quern("tokenize", vocabulary, stdin=TEXT.encode()).stdout) == oracle.encode(TEXT).ids


def test_sentence_piece_equals_sentencepiece(quern, write_gguf):
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TRAINING_TEXTS),
        model_writer=trained,
        model_type="bpe",
        vocab_size=1000,
        byte_fallback=True,
        minloglevel=2,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        split_by_whitespace=False,
        split_by_unicode_script=False,
    )
    oracle = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    ids = range(oracle.vocab_size())
    types = [2 if oracle.is_unknown(i) else 3 if oracle.is_control(i) else 6 if oracle.is_byte(i) else 1 for i in ids]
    pieces, scores = [oracle.id_to_piece(i) for i in ids], [oracle.get_score(i) for i in ids]
    vocabulary = write_gguf({"model": "llama", "tokens": pieces, "scores": scores, "token_type": types})
    assert json.loads(quern("tokenize", vocabulary, stdin=TEXT.encode()).stdout) == oracle.encode(TEXT)


@pytest.mark.parametrize(
    ("saved", "read", "warns"),
    [(b"", b"", False), (b"\xef\xbb\xbf<s>\r\n", b"<s>\r\n", False), (b"caf\xe9\0", b"caf\xe9\0", True)],
)
def test_takes_the_bytes_of_a_file(quern, model, tmp_path, saved, read, warns):
    (tmp_path / "é x.txt").write_bytes(saved)
    result = quern("tokenize", model, "--file", tmp_path / "é x.txt")
    assert json.loads(result.stdout) == [byte + 3 for byte in read]
    assert ("isn't UTF-8" in result.stderr) == warns


@pytest.mark.parametrize(("name", "cause"), [("absent.txt", "No such file"), (".", "directory")])
def test_names_an_unreadable_file(quern, model, tmp_path, name, cause):
    assert cause in quern("tokenize", model, "--file", tmp_path / name, code=1).stderr
