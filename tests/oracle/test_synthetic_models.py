"""A whole model in each format that synth_gguf.py writes, on each device against the reference."""

import math
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

SCRIPT = Path(__file__).resolve().parents[3] / "shared/tools/synth_gguf.py"
if not SCRIPT.exists():
    pytest.skip("there is no ../shared/tools/synth_gguf.py", allow_module_level=True)
SYNTH = runpy.run_path(str(SCRIPT))

TOKENS = np.random.default_rng(0).integers(0, SYNTH["SHAPES"]["tiny"].vocab, 70).tolist()
PRODUCTS = 7 * SYNTH["SHAPES"]["tiny"].layers + 1
# The relative deviation that a product's roundings add. F16's step is at most 2^-10, and it rounds inputs, weights, and
# what attention reads and weighs. On the CPU, an input to quantized weights is in 127 steps up to its block's largest,
# which is about three deviations.
F16_ROUNDINGS = math.sqrt(4) * 2**-10 / math.sqrt(12)
INT8_ROUNDING = 3 / 127 / math.sqrt(12)


@pytest.mark.parametrize("format", ["q4_k_m", *SYNTH["FORMATS"]])
def test_logits(quern, tmp_path, format, device):
    model = tmp_path / "tiny.gguf"
    subprocess.run([sys.executable, SCRIPT, "tiny", format, model], check=True)
    expected = quern.logits(model, TOKENS)
    rounding = INT8_ROUNDING if device == "cpu" and format not in ("f32", "f16", "bf16") else F16_ROUNDINGS
    deviation = math.sqrt(PRODUCTS) * rounding
    for step in (False, True):
        actual = quern.logits(model, TOKENS, device, step)
        errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
        typical = math.sqrt(np.mean(errors**2))
        print(f"{format} on {device}, step={step}: error {typical:.1e}, at most {errors.max():.1e}")
        assert typical < 2 * deviation
        assert errors.max() < 4 * deviation  # some positions magnify errors more than others
    model.unlink()


@pytest.mark.parametrize("shape", ["tiny", "tiny-moe"])
@pytest.mark.parametrize("format", ["q4_k_m", "iq2_xs", "f16"])
def test_logits_on_the_metal_emulator(quern, tmp_path, shape, format, metal_emulator):
    model = tmp_path / "tiny.gguf"
    subprocess.run([sys.executable, SCRIPT, shape, format, model], check=True)
    expected = quern.logits(model, TOKENS)
    for step in (False, True):
        actual = quern.logits(model, TOKENS, metal_emulator, step)
        errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
        print(f"{shape} in {format}, step={step}: median error {np.median(errors):.1e}, at most {errors.max():.1e}")
        assert errors.max() < 0.01
    model.unlink()
