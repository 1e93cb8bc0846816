import os
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

import quern


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def quantized():
    """Gives random Q8_0 blocks on the host, and their values."""

    def make(*shape):
        data = gguf.quantize((torch.randn(shape) * shape[-1] ** -0.5).numpy(), gguf.GGMLQuantizationType.Q8_0)
        return quern.Blocks(data, "Q8_0"), torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType.Q8_0))

    return make


@pytest.fixture
def calls(quantized):
    """Gives a call of each operation, as a function of x [2, 3, 4, 64] and of `out`, on a device or the reference."""
    (table, _), (matrix, _), (stack, _) = quantized(9, 64), quantized(5, 64), quantized(9, 5, 64)
    given = [table.data, np.arange(6).reshape(2, 3), np.array([[1], [0]], np.int32), np.zeros(2, np.int32)]
    given += [np.linspace(1, 2, 64, dtype=np.float32), np.arange(12).reshape(3, 4) % 9]

    def make(device, convert):
        data, ids, pages, starts, row, routes = map(convert, given)
        blocks, on = quern.Blocks(data, "Q8_0"), {"device": device}
        weights, experts = quern.Weights(matrix, device), quern.Weights(stack, device)
        cache = quern.KvCache(2, 4, 64, device=device)

        def attend(x, out):
            quern.store_kv(x, x, cache, pages, starts)
            return quern.attention(x, cache, pages, starts, scale=0.05, sinks=row[:4], out=out)

        def plain(name, *arguments, **options):
            return lambda x, out: getattr(quern, name)(x, *arguments, **options, **on, out=out)

        return {
            "dequantize": lambda x, out: quern.dequantize(blocks, **on, out=out),
            "get_rows": lambda x, out: quern.get_rows(blocks, ids, **on, out=out),
            "matmul": lambda x, out: quern.matmul(weights, x, row[:5], out=out),
            "expert_matmul": lambda x, out: quern.expert_matmul(experts, x[0], routes, out=out),
            "attention": attend,
            "concat": lambda x, out: quern.concat([x, x[:, :1]], 1, **on, out=out),
            "top_k": lambda x, out: quern.top_k(
                x, 3, **on, out=None if out is None else (out, convert(np.zeros(out.shape, int)))
            )[0],
            "rope": plain("rope", ids, layout="half_split", yarn=quern.Yarn(64), scaling=2),
            "softmax": plain("softmax", mask=row),
            "causal_mask": plain("causal_mask", past=5),
            "alibi": plain("alibi", 8),
            "scale": plain("scale", 3),
            "repeat": plain("repeat", (2, 6, 4, 128)),
            **{name: plain(name, row, row) for name in ("rms_norm", "layer_norm")},
            **{name: plain(name, row) for name in ("add", "mul", "div", "gated_silu", "gated_gelu")},
            **{name: plain(name) for name in ("silu", "gelu", "copy", "argmax")},
        }

    return make


@pytest.fixture(scope="session")
def python():
    """Runs another interpreter, which imports the same package."""
    paths = [str(Path(quern.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}

    def run(*arguments, cwd=None):
        result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment, cwd=cwd)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run
