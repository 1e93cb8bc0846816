"""The model's template joins the messages, with BOS before them and EOS after each but the user's."""

import fcntl
import os
import pty
import re
import select
import subprocess
import termios

import pytest

COUNTS = re.compile(r"(\d+) tokens of prompt, (\d+) of them cached, and (\d+) of reply")


def counts(text):
    return [tuple(map(int, found)) for found in COUNTS.findall(text)]


def test_a_prompt_is_one_message_unless_it_is_raw(quern, chat_model):
    options = ["--system", "Be brief", "--verbose"]
    for result in [quern("run", chat_model, "1\na", *options), quern("run", chat_model, *options, stdin=b"1\na\r\n")]:
        assert (result.stdout, counts(result.stderr)) == ("bcd\n", [(13, 0, 3)])
    for option in ["--raw", "--special"]:
        assert quern("run", chat_model, "t", option).stdout == "<think>r</think>s\n"


def test_markers_in_a_message_stay_text(quern, chat_model):
    assert counts(quern("run", chat_model, "<s></s><think>a", "--verbose").stderr) == [(16, 0, 3)]


def test_reasoning_goes_to_standard_error(quern, chat_model):
    result = quern("run", chat_model, "a", "--think", "on", "--device", "cpu")
    assert (result.stdout, result.stderr) == ("s\n", "r\n\n")
    assert quern("run", chat_model, "a", "--think", "off", "--variables", '{"ending": "b"}').stdout == "cd\n"


def test_each_turn_computes_only_what_is_new(quern, chat_model):
    result = quern("run", chat_model, "a", "--chat", "--verbose", stdin=b"\xef\xbb\xbfb\r\n\n/clear\nc\n/exit\na\n")
    assert result.stdout == "bcd\ncd\nd\n"
    assert counts(result.stderr) == [(2, 0, 3), (7, 6, 2), (2, 1, 1)]


def test_a_full_context_forgets_the_oldest_turns_but_not_the_system_prompt(quern, chat_model):
    result = quern("run", chat_model, "--chat", "--system", "12345", "--context", 41, "--verbose", stdin=b"a\n" * 9)
    assert result.stdout == "bcd\n" * 9
    assert [turn[0] for turn in counts(result.stderr)] == [8, 13, 18, 23, 28, 33, 38, 18, 23]
    assert result.stderr.count("forgotten") == result.stderr.count("the oldest 10 messages are forgotten") == 1


def test_a_reply_goes_on_when_the_context_fills_under_it(quern, chat_model):
    def chat(most):
        return quern("run", chat_model, "--chat", "--context", 30, "--max-tokens", most, stdin=b"a\na\na\nx\n")

    assert chat(25).stdout == "bcd\n" * 3 + "x" * 25 + "\n"
    result = chat(99)
    assert result.stdout.endswith("\n" + "x" * 29 + "\n")
    assert "the context of 30 tokens is full" in result.stderr


def test_a_template_from_a_file(quern, scripted_model, tmp_path):
    (tmp_path / "t").write_bytes(b"\xef\xbb\xbf{% if 1 %}\r\n{{ messages[-1].content }}b{% endif %}\r\n")
    result = quern("run", scripted_model, "x", "--template", tmp_path / "t", "--system", "Unread", "--verbose")
    assert (result.stdout, counts(result.stderr)) == ("cd\n", [(3, 0, 2)])
    assert "system prompt changes nothing" in result.stderr


def test_errors(quern, chat_model, scripted_model, tmp_path):
    (tmp_path / "t").write_text("\n{% iff %}")
    assert "no chat template" in quern("run", scripted_model, "--chat", code=1).stderr
    assert "line 2" in quern("run", chat_model, "a", "--template", tmp_path / "t", code=1).stderr
    assert "variables" in quern("run", chat_model, "a", "--variables", "[]", code=1).stderr
    for options in [[], ["--chat"]]:
        assert (
            "300 tokens don't fit in a context of 256" in quern("run", chat_model, "a" * 299, *options, code=1).stderr
        )


class Terminal:
    def __init__(self, command):
        self.keys, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (24, 80))
        self.process = subprocess.Popen(
            list(map(str, command)),
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            env=os.environ | {"TERM": "xterm", "LC_ALL": "C", "EDITRC": os.devnull},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(theirs)
        self.type(b"")

    def type(self, keys, until=rb"\x1b\[\?2004h.*> $"):
        """Gives what appears up to the next prompt."""
        os.write(self.keys, keys)
        shown = b""
        while not re.search(until, shown, re.DOTALL):
            assert select.select([self.keys], [], [], 60)[0], shown
            shown += os.read(self.keys, 1 << 16)
        # The prompt may appear before the editor has the terminal.
        while b"2004h" in shown and termios.tcgetattr(self.keys)[3] & termios.ICANON:
            select.select([], [], [], 0.001)
        return shown.decode()


@pytest.fixture
def terminal(request, binary, chat_model):
    context = getattr(request, "param", 100_000)
    started = Terminal([binary, "run", chat_model, "--verbose", "--context", context, "--max-tokens", 99_000])
    yield started
    os.write(started.keys, b"\x04")
    try:
        assert started.process.wait(60) == 0
    finally:
        started.process.kill()
        os.close(started.keys)


def test_lines_can_be_edited_and_recalled(terminal):
    assert counts(terminal.type("a😀\x7f\x1b[Dé\r".encode())) == [(4, 0, 3)]
    assert counts(terminal.type(b"\x1b[A\r")) == [(11, 8, 3)]


def test_a_paste_is_one_message(terminal):
    assert counts(terminal.type(b"\x1b[200~1\r\n2\r\r\t3\x1b[201~\x1b\ra\r")) == [(10, 0, 3)]


def test_ctrl_c_stops_the_reply_and_not_the_chat(terminal):
    terminal.type(b"x\r", until=b"xxxx")
    [(_, _, length)] = counts(terminal.type(b"\x03"))
    assert length < 99_000
    terminal.type(b"dropped", until=b"dropped")
    terminal.type(b"\x03")
    assert counts(terminal.type(b"a\r")) == [(length + 4, length + 2, 3)]


@pytest.mark.parametrize("terminal", [20], indirect=True)
def test_the_chat_outlives_a_message_that_does_not_fit(terminal):
    terminal.type(b"a\r")
    assert "31 tokens don't fit in a context of 20" in terminal.type(b"a" * 30 + b"\r")
    assert counts(terminal.type(b"a\r")) == [(7, 6, 3)]
