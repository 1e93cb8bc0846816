"""Every format's bit layout against the gguf package's."""

import os
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest

QUERN = Path(os.environ.get("QUERN", Path(__file__).parents[2] / "build/bin/quern"))


def pipe(*arguments, data=b""):
    return subprocess.run(
        [QUERN.with_name("dequantize_pipe"), *arguments], input=data, capture_output=True, check=True
    ).stdout


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # random bytes hold infinite scales
def test_random_blocks_decode_exactly():
    kinds = [gguf.GGMLQuantizationType(int(word)) for word in pipe().split()]
    assert kinds
    for kind in kinds:
        _, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        blocks = np.random.default_rng(0).integers(0, 256, (4096, block_bytes), dtype=np.uint8)
        weights = np.frombuffer(pipe(str(kind.value), data=blocks.tobytes()), dtype=np.float32)
        np.testing.assert_array_equal(weights, gguf.quants.dequantize(blocks, kind).ravel(), err_msg=kind.name)
