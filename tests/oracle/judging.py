"""What transformers says a model's logits are, and how close Quern's must be."""

import gguf
import numpy as np
import torch
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

# Both sides hold the same weights and the reference is exact, so this covers only transformers' float32 arithmetic.
TOLERANCE = 2e-4


def through_f16(weights):
    return weights.half().float()


def through_q8_0(weights):
    if weights.shape[1] % 32 != 0:
        return weights
    q8_0 = gguf.GGMLQuantizationType.Q8_0
    return torch.from_numpy(gguf.dequantize(gguf.quantize(weights.contiguous().numpy(), q8_0), q8_0))


@torch.no_grad()
def transformers_logits(source, tokens, rounding=None):
    """`rounding` first gives the matrices the values that they have in the format under test."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    if rounding:
        transposed = {id(module.weight) for module in model.modules() if isinstance(module, Conv1D)}
        for name, weights in model.named_parameters():
            if weights.ndim == 2 and not name.endswith("wpe.weight"):
                rows = weights.data.T if id(weights) in transposed else weights.data
                rows.copy_(rounding(rows))
    return model(torch.tensor([tokens])).logits[0].numpy()


def assert_matches(quern, model, tokens, expected):
    """In prefill and token by token, each position's error is small beside the spread of its logits."""
    spread = np.linalg.norm(expected - expected.mean(axis=1, keepdims=True), axis=1)
    for step in (False, True):
        actual = quern.logits(model, tokens, step=step)
        assert actual.shape == expected.shape
        errors = np.linalg.norm(actual - expected, axis=1) / spread
        print(f"step={step}: largest error {errors.max():.1e}")
        assert errors.max() < TOLERANCE
