import os
import subprocess

import pytest


def test_stops_silently_at_the_end_token(quern, scripted_model):
    result = quern("run", scripted_model, "a", "--device", "cpu")
    assert (result.stdout, result.stderr) == ("bcd\n", "")


@pytest.mark.parametrize("typed", [b"a", b"a\n", b"a\r\n", b"\xef\xbb\xbfa"])
def test_reads_the_prompt_from_standard_input(quern, scripted_model, typed):
    assert quern("run", scripted_model, stdin=typed).stdout == "bcd\n"


def test_writes_only_valid_utf8(quern, scripted_model):
    assert quern("run", scripted_model, "e").stdout == "€\ufffd\ufffd\n"


@pytest.mark.parametrize(
    ("options", "length", "reason"),
    [(["--max-tokens", 5], 5, "--max-tokens 5"), (["--context", 10], 9, "context of 10"), ([], 255, "context of 256")],
)
def test_says_which_limit_ended_the_text(quern, scripted_model, options, length, reason):
    result = quern("run", scripted_model, "x", *options)
    assert result.stdout == "x" * length + "\n"
    assert reason in result.stderr


def test_refuses_300_tokens_in_a_context_of_256(quern, model):
    assert "300 tokens don't fit in a context of 256" in quern("run", model, "a" * 299, code=1).stderr


def test_markers_stay_text_unless_asked(quern, scripted_model):
    assert "6 tokens" in quern("run", scripted_model, "</s>a", "--context", 3, code=1).stderr
    assert quern("run", scripted_model, "</s>a", "--context", 3, "--special").stdout == "b\n"


def test_a_seed_repeats_the_text(quern, model):
    texts = [quern("run", model, "a", "--max-tokens", 40, "--seed", seed).stdout for seed in [1, 1, 2]]
    assert texts[0] == texts[1] != texts[2]


def test_a_penalty_breaks_a_loop(quern, scripted_model):
    # x leads by a logit of sqrt(512), which three uses at a cost of 10 each undo. Then <unk> wins, with the lowest id.
    assert quern("run", scripted_model, "x", "--temperature", 0, "--frequency-penalty", 10).stdout == "xx<unk>\n"


def test_nan_logits_are_an_error(quern, nan_model):
    assert "NaN" in quern("run", nan_model, "a", code=1).stderr


def test_a_closed_pipe_ends_it_quietly(binary, scripted_model):
    reader, writer = os.pipe()
    os.close(reader)
    command = [binary, "run", scripted_model, "x", "--device", "cpu"]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, b"")
