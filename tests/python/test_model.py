import gc
import signal
import subprocess

import numpy as np
import pytest

import quern


def test_text_comes_in_whole_characters(scripted_model, device):
    stream = quern.Model(scripted_model, device=device).generate("e", temperature=0)
    gc.collect()  # the stream alone holds the model
    assert stream.stop_reason is None
    assert list(stream) == ["€", "\ufffd", "\ufffd"]
    assert stream.stop_reason == "end"


def test_limits_say_so(scripted_model):
    model = quern.Model(scripted_model, context=8)
    stream = model.generate("x", max_tokens=3)
    assert ("".join(stream), stream.stop_reason) == ("xxx", "max_tokens")
    stream = model.generate("x")
    assert ("".join(stream), stream.stop_reason) == ("x" * 7, "context")
    with pytest.raises(quern.Error, match="11 tokens don't fit in a context of 8"):
        model.generate("x" * 10)


def test_gives_the_programs_text(binary, model, device):
    options = {"seed": 5, "max_tokens": 40, "repeat_penalty": 1.5, "penalty_window": 9, "top_k": 20, "top_p": 0.9}
    options |= {"min_p": 0.01, "temperature": 1.25, "frequency_penalty": 0.25, "presence_penalty": 0.5}
    prompt = "long enough for several steps " * 150
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    command = [binary, "run", model, prompt, "--device", device, "--context", "5000", *flags]
    expected = subprocess.run(command, capture_output=True, check=True).stdout.decode()
    assert "".join(quern.Model(model, device=device, context=5000).generate(prompt, **options)) + "\n" == expected


def test_seeds_are_random_by_default(model):
    loaded = quern.Model(model)
    assert len({"".join(loaded.generate("a", max_tokens=30)) for _ in range(5)}) > 1


def test_a_dropped_stream_leaves_the_model_free(scripted_model):
    model = quern.Model(scripted_model)
    first = model.generate("x")
    assert next(first) == "x"
    assert "".join(model.generate("a")) == "bcd"
    with pytest.raises(quern.Error, match="started another text"):
        next(first)


@pytest.mark.parametrize("prompt", ["x", "x" * 30_000], ids=["in decode", "in a long prompt"])
def test_a_signal_interrupts(scripted_model, prompt):
    model = quern.Model(scripted_model, device="cpu", context=1 << 16)
    stream, pieces = model.generate(prompt, max_tokens=1 << 16), []
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)  # as for Ctrl-C
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            pieces.extend(stream)  # which runs no bytecode, so only Quern can notice the signal
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert stream.stop_reason is None
    assert len(prompt) == 1 or not pieces
    assert "".join(model.generate("a")) == "bcd"


def test_markers_stay_text(model):
    loaded = quern.Model(model)
    assert loaded.tokenize("</s>") == [1, *(byte + 3 for byte in b"</s>")]
    assert loaded.tokenize("</s>", add_bos=False, special=True) == [2]


def test_chat(chat_model):
    model, messages = quern.Model(chat_model), [{"role": "user", "content": "a"}]
    stream = model.chat(messages)
    assert ("".join(stream), stream.stop_reason) == ("bcd", "end")
    messages += [stream.message, {"role": "user", "content": "</s>"}]
    assert quern.ChatTemplate(chat_model).render(messages).tokens == [
        1,
        *model.tokenize("abcd</s>", special=True)[1:],
        *model.tokenize("</s>")[1:],
    ]
    stream = model.chat(messages, thinking=True)
    assert list(stream) == ["s"]
    assert stream.message == {"role": "assistant", "content": "s", "reasoning_content": "r"}


def test_a_chat_gives_the_same_reply_from_the_cache_as_afresh(model):
    loaded = quern.Model(model, device="reference", chat_template="{{ messages|join('|', 'content') }}")
    messages = [{"role": "user", "content": text} for text in ["first", "second"]]
    list(loaded.chat(messages[:1], max_tokens=5))
    cached = "".join(loaded.chat(messages, max_tokens=9, seed=1))
    assert cached == "".join(loaded.generate("first|second", max_tokens=9, seed=1))


def test_logits(scripted_model, device):
    model = quern.Model(scripted_model, device=device)
    for _ in range(2):
        logits = model.logits(model.tokenize("abc", add_bos=False))
        assert (logits.shape, logits.dtype) == ((3, model.vocabulary), np.float32)
        assert logits.argmax(1).tolist() == model.tokenize("bcd", add_bos=False)


def test_errors(model, nan_model, tmp_path):
    (tmp_path / "empty.gguf").touch()
    for call, message in [
        (lambda: quern.Model(tmp_path / "empty.gguf"), "empty.gguf"),
        (lambda: quern.Model(model, device="tpu"), "unknown device 'tpu'"),
        (lambda: quern.Model(model).generate("a", top_p=2), "top-p is 2"),
        (lambda: quern.Model(model).generate("a", max_tokens=-1), "max_tokens is -1"),
        (lambda: quern.Model(model).logits([259]), "token 259 is outside"),
        (lambda: quern.Model(model).chat([{"role": "user"}]), "no chat template"),
        (lambda: list(quern.Model(nan_model).generate("a")), "NaN"),
    ]:
        with pytest.raises(quern.Error, match=message):
            call()
