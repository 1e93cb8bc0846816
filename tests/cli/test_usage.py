import re

import pytest


def test_version(quern):
    assert re.fullmatch(r"quern \d+\.\d+\.\d+\n", quern("--version").stdout)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "Usage"),
        ("grind", "grind"),
        ("run", "MODEL"),
        ("run m.gguf --device tpu", "tpu"),
        ("run m.gguf --top-p 2", "top-p"),
        ("run m.gguf --temperature nan", "temperature"),
        ("run m.gguf --seed -1", "--seed"),
        ("run m.gguf --raw --system a", "--raw"),
        ("run m.gguf --think maybe", "--think"),
        ("bench m.gguf --batch 0", "--batch"),
        ("bench m.gguf --prompt 0 --generate 0", "nothing to measure"),
        ("bench", "MODEL or --ops"),
        ("bench m.gguf --ops", "MODEL"),
        ("bench --ops --batch 2", "--batch"),
        ("bench m.gguf --shape 4x32", "--ops"),
        ("bench --ops --shape 4096", "ROWSxCOLUMNS"),
        ("bench --ops --tokens 1,0", "--tokens"),
        ("selftest --cases 0", "--cases"),
        ("selftest --device tpu", "tpu"),
        ("logits m.gguf --tokens 1,x --output f.npy", "'x'"),
        ("logits m.gguf --tokens 99999999999 --output f.npy", "--tokens"),
        ("logits m.gguf --tokens 1", "--output"),
        ("perplexity m.gguf --context 1", "--context"),
        ("perplexity m.gguf --against-device cpu", "--against"),
    ],
)
def test_a_usage_error_exits_with_2(quern, arguments, cause):
    assert cause in quern(*arguments.split(), code=2).stderr


@pytest.mark.parametrize("command", ["run", "bench", "tokenize", "perplexity", "inspect"])
def test_a_missing_model_exits_with_1(quern, tmp_path, command):
    assert "absent.gguf" in quern(command, tmp_path / "absent.gguf", code=1).stderr
