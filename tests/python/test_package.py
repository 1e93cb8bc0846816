import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def test_torch_is_not_imported(python):
    code = """if True:
        import sys, numpy, quern
        print(quern.scale(numpy.ones(1, "f"), 2), quern.KvCache(1, 1, 64).device, "torch" in sys.modules)"""
    assert python("-c", code) == "[2.] cpu False\n"


def test_the_stub_is_the_modules(python, tmp_path):
    pytest.importorskip("nanobind")
    python(ROOT / "scripts/write_stub.py", tmp_path / "stub.pyi")
    assert (ROOT / "python/quern/_quern.pyi").read_text() == (tmp_path / "stub.pyi").read_text(), "run `make stub`"


def test_the_examples_in_the_docs(python, chat_model, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    (tmp_path / "examples.py").write_text("\n".join(blocks))
    (tmp_path / "model.gguf").symlink_to(chat_model)
    printed = re.findall(r"^print\(.*  # (.*)$", "".join(blocks), re.MULTILINE)
    assert printed
    assert python("examples.py", cwd=tmp_path).splitlines()[: len(printed)] == printed


def test_mypy_knows_the_kind_of_a_result(python, tmp_path):
    pytest.importorskip("mypy")
    code = """
from typing import Any, assert_type
import numpy as np, numpy.typing as npt, torch
import quern, quern.torch

blocks = quern.read_gguf("model.gguf").tensors["output.weight"]
assert_type(quern.matmul(quern.Weights(blocks, torch.device("cuda")), torch.ones(2)), torch.Tensor)
assert_type(quern.add(np.ones(2), torch.ones(2)), npt.NDArray[Any])
assert_type(quern.torch.Linear(blocks).dequantize(), torch.Tensor)
assert_type(list(quern.Model("model.gguf").generate("a")), list[str])
quern.silu([1.0])  # type: ignore[type-var]
"""
    assert python(
        "-m", "mypy", "--strict", "--cache-dir", ROOT / ".mypy_cache/user", "-c", code, cwd=tmp_path
    ).startswith("Success")
