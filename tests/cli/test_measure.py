"""The commands that report on a model: logits, perplexity, bench and inspect."""

import json
import statistics

import numpy as np
import pytest

TEXT = b"Two stones, one turned by hand."


@pytest.fixture
def logits(quern, tmp_path):
    def run(model, tokens, *options):
        quern("logits", model, "--tokens", ",".join(map(str, tokens)), "--output", tmp_path / "logits.npy", *options)
        return np.load(tmp_path / "logits.npy")

    return run


def figures(result):
    return {name: float(value) for name, value in map(str.split, result.stdout.splitlines())}


@pytest.mark.parametrize("options", [[], ["--step"]])
def test_logits_are_near_the_reference(logits, model, options):
    actual = logits(model, range(70), *options)
    exact = logits(model, range(70), "--device", "reference")
    assert (actual.shape, actual.dtype) == ((70, 259), np.float32)
    assert np.linalg.norm(actual - exact) < 0.01 * np.linalg.norm(exact)


def test_a_q8_0_cache_is_smaller_and_near(quern, logits, model):
    def cache_bytes(name):
        report = quern("bench", model, "--prompt", 2, "--generate", 2, "--cache", name, "--json").stdout
        return json.loads(report)["kv_cache_bytes"]

    assert cache_bytes("Q8_0") * 64 == cache_bytes("f16") * 34
    usual = logits(model, range(70))
    assert 0 < np.linalg.norm(logits(model, range(70), "--cache", "q8_0") - usual) < 0.03 * np.linalg.norm(usual)
    assert "q4_0" in quern("bench", model, "--cache", "q4_0", code=2).stderr


def test_logits_rows_follow_the_tokens(logits, scripted_model):
    assert list(logits(scripted_model, ["0100", 102, 101]).argmax(axis=1)) == [101, 103, 102]


def test_logits_and_bench_need_no_tokenizer(quern, logits, write_llama):
    model = write_llama(tokenizer={})
    assert logits(model, [1]).shape == (1, 259)
    assert "decode_tokens_per_s" in quern("bench", model, "--prompt", 2, "--generate", 2).stdout


@pytest.mark.parametrize(("tokens", "cause"), [("1,2", "NaN"), ("259", "token 259"), ("1," * 299 + "1", "300 tokens")])
def test_failed_logits_leave_the_old_file(quern, nan_model, tmp_path, tokens, cause):
    output = tmp_path / "logits.npy"
    output.write_text("old")
    assert cause in quern("logits", nan_model, "--tokens", tokens, "--output", output, code=1).stderr
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_logits_name_an_unwritable_output(quern, model, tmp_path):
    output = tmp_path / "absent" / "logits.npy"
    assert str(output) in quern("logits", model, "--tokens", 1, "--output", output, code=1).stderr


def test_perplexity_and_divergence_follow_from_the_logits(quern, logits, model, write_llama):
    other = write_llama(seed=1)
    tokens = [byte + 3 for byte in TEXT]

    def log_probabilities(source):
        windows = [[1, *tokens[start : start + 11]] for start in range(0, len(tokens), 11)]
        rows = np.concatenate([logits(source, window[:-1]) for window in windows]).astype(np.float64)
        return rows - np.logaddexp.reduce(rows, axis=1, keepdims=True)

    ours, truth = log_probabilities(model), log_probabilities(other)
    expected = {"tokens": len(tokens), "perplexity": np.exp(-ours[range(len(tokens)), tokens].mean())}
    assert figures(quern("perplexity", model, "--context", 12, stdin=TEXT)) == pytest.approx(expected, rel=1e-5)
    expected |= {
        "against_perplexity": np.exp(-truth[range(len(tokens)), tokens].mean()),
        "kl_divergence": (np.exp(truth) * (truth - ours)).sum(axis=1).mean(),
        "same_top_token": round((truth.argmax(axis=1) == ours.argmax(axis=1)).mean(), 4),
    }
    compared = quern("perplexity", model, "--context", 12, "--against", other, stdin=TEXT)
    assert figures(compared) == pytest.approx(expected, rel=1e-5)


def test_a_model_is_near_its_own_exact_run(quern, model):
    result = figures(quern("perplexity", model, "--against", model, "--against-device", "reference", stdin=TEXT * 10))
    assert result["tokens"] == len(TEXT) * 10
    assert 0 < result["kl_divergence"] < 1e-3


def test_perplexity_refuses_an_empty_text(quern, model):
    assert "too few" in quern("perplexity", model, code=1).stderr


@pytest.mark.parametrize(("prompt", "generate", "depth"), [(30, 4, 30), (0, 64, 0), (64, 0, 0), (0, 1, 63)])
def test_bench_sizes_the_cache_to_the_work(quern, scripted_model, prompt, generate, depth):
    options = f"--prompt {prompt} --generate {generate} --depth {depth} --batch 3 --threads 1 --json"
    report = json.loads(quern("bench", scripted_model, *options.split()).stdout)
    assert report["kv_cache_bytes"] == 3 * 64 * 2 * 512 * 2
    for phase, tokens in [("prefill", prompt), ("decode", generate)]:
        assert report[f"{phase}_tokens_per_s"] == statistics.median(report[f"{phase}_samples"])
        assert (report[f"{phase}_tokens_per_s"] > 0) == (tokens > 0)


def test_inspect_lists_metadata_tensors_and_memory(quern, model):
    lines = [" ".join(line.split()) for line in quern("inspect", model).stdout.splitlines()]
    assert 'general.architecture "llama"' in lines
    assert "token_embd.weight F16 512 x 259 0.25 MiB" in lines
    assert "F32 3 tensors 1536 weights 0.01 MiB" in lines
    assert "KV cache for 256 tokens 0.50 MiB" in lines


def test_inspect_escapes_strings_and_explains_a_model_that_cannot_run(quern, write_llama):
    text = quern("inspect", write_llama(tokenizer={"model": "\x1b[2J"}, output=np.ones((3, 32)))).stdout
    assert "\x1b" not in text
    assert "can't be run" in text
