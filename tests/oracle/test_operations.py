"""The reference's operations, with all their options, against PyTorch and transformers in double precision."""

import functools
import math

import gguf
import numpy as np
import pytest
import torch
from torch.nn import functional
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.bloom.modeling_bloom import build_alibi_tensor
from transformers.models.gptj import modeling_gptj
from transformers.models.llama import modeling_llama
from transformers.models.mpt.modeling_mpt import build_mpt_alibi_tensor

import quern

Q8_0 = gguf.GGMLQuantizationType.Q8_0
# Options are floats, so the tests give values that a float holds exactly.
EPSILON = 2.0**-7
# Where transformers computes slopes and frequencies in float32, they are off by a few of its roundings.
FLOAT32 = 8 * 2.0**-24


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def reference(name, *arguments, **options):
    return getattr(quern, name)(*arguments, **options, device="reference")


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def check(actual, expected, tolerance=1e-12):
    torch.testing.assert_close(actual, expected, rtol=1e-12, atol=tolerance, equal_nan=True)


def quantized(*shape):
    """Blocks, and their values."""
    data = gguf.quantize(normal(*shape).float().numpy(), Q8_0)
    return quern.Blocks(data, "Q8_0"), torch.from_numpy(gguf.dequantize(data, Q8_0)).double()


def distances(queries, keys, past):
    return torch.arange(past, past + queries)[:, None] - torch.arange(keys)


def alibi_terms(heads, max_bias, distance):
    """MPT's bias for the key before the last is minus the slope."""
    return build_mpt_alibi_tensor(heads, 2, max_bias)[..., :1].double() * distance.abs()


gelu = functools.partial(functional.gelu, approximate="tanh")
BINARY = {
    "add": torch.add,
    "mul": torch.mul,
    "div": torch.div,
    "gated_silu": lambda gate, up: functional.silu(gate) * up,
    "gated_gelu": lambda gate, up: gelu(gate) * up,
}


@pytest.mark.parametrize("name", BINARY)
@pytest.mark.parametrize("other", [(2, 3, 1, 5), (5,), (3, 4, 1), ()])
def test_binary(name, other):
    a, b = normal(2, 3, 1, 5), normal(*other)
    check(reference(name, a, b), BINARY[name](a, b))
    check(reference(name, b, a), BINARY[name](b, a))


def test_unary():
    x = torch.cat([normal(100) * 4, torch.tensor([0, 100, -100, 1e30, -1e30])])
    check(reference("silu", x), functional.silu(x))
    check(reference("gelu", x), gelu(x))
    check(reference("scale", x, -0.375), x * -0.375)


@pytest.mark.parametrize("has_gain", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
def test_norms(has_gain, has_bias):
    x, gain, bias = normal(2, 3, 37) + 3, normal(37) if has_gain else None, normal(37) if has_bias else None
    check(reference("layer_norm", x, gain, bias, epsilon=EPSILON), functional.layer_norm(x, [37], gain, bias, EPSILON))
    expected = functional.rms_norm(x, [37], gain, EPSILON) + (bias if has_bias else 0)
    check(reference("rms_norm", x, gain, bias, epsilon=EPSILON), expected)


@pytest.mark.parametrize("past", [0, 3, 20])
def test_causal_mask(past):
    scores = normal(2, 4, 9)
    visible = torch.ones(4, 9, dtype=torch.bool).tril(past)
    check(reference("causal_mask", scores, past=past), scores.masked_fill(~visible, -math.inf))


@pytest.mark.parametrize("heads", [1, 3, 8, 12, 71])
def test_alibi(heads):
    scores = normal(2, heads, 4, 9)
    for max_bias in (8, 5):
        expected = scores + alibi_terms(heads, max_bias, distances(4, 9, 3))
        check(reference("alibi", scores, max_bias, past=3), expected, 9 * FLOAT32)
    # BLOOM's bias counts from the first key, where Quern's counts back from the query.
    bloom = build_alibi_tensor(torch.ones(1, 9), heads, torch.float64)
    last_query = reference("alibi", torch.zeros_like(bloom), 8, past=8)
    check(last_query, bloom - bloom[..., -1:], 9 * heads * FLOAT32)  # its slopes are powers of one rounded base


def test_softmax():
    scores, mask = normal(2, 6, 4, 9) * 3, normal(4, 9)
    mask[1, 2:5] = -math.inf
    check(reference("softmax", scores + 1000), scores.softmax(-1))
    check(reference("softmax", scores, scale=0.25, mask=mask), (scores / 4 + mask).softmax(-1))
    expected = (scores / 4 + mask + alibi_terms(6, 8, distances(4, 9, 5))).softmax(-1)
    check(reference("softmax", scores, scale=0.25, mask=mask, alibi_max_bias=8, past=5), expected, 9 * FLOAT32)
    # PyTorch gives NaN here, on purpose.
    check(reference("softmax", scores, mask=torch.tensor(-math.inf)), torch.zeros_like(scores))


def rotated_by_transformers(x, positions, frequencies, layout, magnitude=1):
    angles = positions[..., None] * frequencies.double()
    turning, rest = x[..., : 2 * len(frequencies)], x[..., 2 * len(frequencies) :]
    if layout == "adjacent":
        turned = modeling_gptj.apply_rotary_pos_emb(turning, angles.sin(), angles.cos())
    else:
        angles = torch.cat([angles, angles], -1)
        turned, _ = modeling_llama.apply_rotary_pos_emb(turning, turning, angles.cos(), angles.sin(), unsqueeze_dim=2)
    return torch.cat([turned * magnitude, rest], -1)


@pytest.mark.parametrize("layout", ["adjacent", "half_split"])
@pytest.mark.parametrize("rotated", [None, 8])
def test_rope(layout, rotated):
    x, positions = normal(2, 5, 3, 16), torch.randint(0, 100, (2, 5))
    pairs = (rotated or 16) // 2
    frequencies = 500.0 ** -(torch.arange(pairs, dtype=torch.float64) / pairs)
    rope = functools.partial(reference, "rope", layout=layout, rotated=rotated, base=500)
    check(rope(x, positions), rotated_by_transformers(x, positions, frequencies, layout))
    check(rope(x, positions[0]), rotated_by_transformers(x, positions[:1], frequencies, layout))
    factors = normal(pairs).abs() + 1
    expected = rotated_by_transformers(x, positions, frequencies / 4 / factors, layout)
    check(rope(x, positions, scaling=4, frequency_factors=factors), expected)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"rope_type": "linear"}, None),
        ({}, {}),
        ({"truncate": False}, {"whole_pairs": False}),
        ({"beta_fast": 8.0, "beta_slow": 2.0}, {"beta_fast": 8, "beta_slow": 2}),
        (
            {"beta_fast": 4.0, "beta_slow": 4.0, "truncate": False},
            {"beta_fast": 4, "beta_slow": 4, "whole_pairs": False},
        ),
        ({"attention_factor": 1.5}, {"magnitude": 1.5}),
        ({"partial_rotary_factor": 0.5}, {}),
    ],
)
@pytest.mark.parametrize("context", [64, 4096, 1 << 20])  # the first and last put an end of the blend past the pairs
def test_rope_scaling(theirs, ours, context):
    parameters = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 8.0} | theirs
    if ours is not None:
        parameters["original_max_position_embeddings"] = context
    config = LlamaConfig(head_dim=64, max_position_embeddings=8 * context, rope_parameters=parameters)
    frequencies, magnitude = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config, "cpu")
    x, positions = torch.ones(1, 3, 1, 64, dtype=torch.float64), torch.tensor([[0, 1, 1000]])
    yarn = None if ours is None else quern.Yarn(context, **ours)
    actual = reference("rope", x, positions, layout="half_split", rotated=2 * len(frequencies), scaling=8, yarn=yarn)
    # An element is off by its angle's error, times the length of its pair.
    angles = functional.pad(
        (positions[..., None, None] * frequencies).repeat(1, 1, 1, 2), (0, 64 - 2 * len(frequencies))
    )
    error = actual - rotated_by_transformers(x, positions, frequencies, "half_split", magnitude)
    assert (error.abs() <= math.sqrt(2) * magnitude * FLOAT32 * (1 + angles)).all()


FLOAT_TYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.mark.parametrize("source", FLOAT_TYPES)
@pytest.mark.parametrize("target", FLOAT_TYPES)
def test_copy_rounds_as_pytorch_does(source, target):
    if source == torch.float32:  # every tie of either narrow type, and its neighbours
        ties = torch.arange(-(1 << 31), 1 << 31, 1 << 12)
        x = (ties[:, None] + torch.tensor([-1, 0, 1])).int().view(source)
    else:
        x = torch.arange(-(1 << 15), 1 << 15).short().view(source)
    torch.testing.assert_close(reference("copy", x, dtype=target), x.to(target), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int16, torch.int32, torch.int64])
def test_repeat_and_concat(dtype):
    x = (normal(3, 1, 2) * 1000).to(dtype).permute(2, 1, 0)
    assert torch.equal(reference("repeat", x, (2, 4, 5, 9)), x.repeat(2, 2, 5, 3))
    for dimension in range(-3, 3):
        parts = [x, x.repeat_interleave(2, dimension), x.narrow(dimension, 0, 0), x.flip(0)]
        assert torch.equal(reference("concat", parts, dimension), torch.cat(parts, dimension))


@pytest.mark.parametrize("k", [1, 7, 40])
def test_top_k_and_argmax(k):
    x = (normal(3, 4, 40) * 2).round()  # full of ties
    x[0, 0, [5, 9]], x[0, 1, 3], x[0, 2] = math.nan, math.inf, -math.inf
    values, indexes = reference("top_k", x, k)
    check(values, x.topk(k).values)
    check(indexes, x.argsort(descending=True, stable=True)[..., :k])
    check(reference("argmax", x), x.argmax(-1))


def test_get_rows():
    (table, values), ids = quantized(7, 64), torch.randint(0, 7, (2, 3, 4))
    check(reference("get_rows", table, ids, dtype=torch.float64), functional.embedding(ids, values))


@pytest.mark.parametrize("leading", [(), (4,), (2, 3, 4)])
def test_matmul(leading):
    (blocks, values), x, bias, out = quantized(5, 96), normal(*leading, 96), normal(5), normal(*leading, 5)
    weights = quern.Weights(blocks, "reference")
    check(quern.matmul(weights, x), functional.linear(x, values))
    expected = out + functional.linear(x, values, bias)
    check(quern.matmul(weights, x, bias, accumulate=True, out=out), expected)


def test_matmul_shares_each_matrix_among_neighbours():
    (blocks, values), x, bias = quantized(2, 3, 5, 32), normal(4, 9, 7, 32), normal(2, 3, 5)

    def spread(tensor):
        return tensor.repeat_interleave(2, 0).repeat_interleave(3, 1)

    check(quern.matmul(quern.Weights(blocks, "reference"), x, bias), x @ spread(values).mT + spread(bias)[:, :, None])


@pytest.mark.parametrize("slots", [(), (1,), (3,)])
def test_expert_matmul(slots):
    (blocks, values), x, ids = quantized(4, 5, 32), normal(6, *slots, 32), torch.randint(0, 4, (6, 3))
    experts, bias, out = quern.Weights(blocks, "reference"), normal(4, 5), normal(6, 3, 5)
    products = (values[ids] @ x.view(6, -1, 32, 1))[..., 0]
    check(quern.expert_matmul(experts, x, ids), products)
    expected = out + products + bias[ids]
    check(quern.expert_matmul(experts, x, ids, bias, accumulate=True, out=out), expected)


def as_cached(x, format):
    if format == "F16":
        return x.half().double()
    padded = functional.pad(x, (0, -x.shape[-1] % 32)).float().numpy()
    return torch.from_numpy(gguf.dequantize(gguf.quantize(padded, Q8_0), Q8_0)).double()[..., : x.shape[-1]]


def attention_by_pytorch(queries, keys, values, start, options):
    """For one sequence: [heads, positions, head_size]."""
    heads, tokens, size = queries.shape
    scale, cap = options.get("scale", float(np.float32(size**-0.5))), options.get("soft_cap")
    distance = distances(tokens, keys.shape[1], start)
    terms = torch.zeros(heads, *distance.shape, dtype=torch.float64)
    if "alibi_max_bias" in options:
        terms += alibi_terms(heads, options["alibi_max_bias"], distance)
    if "mask" in options:
        terms += functional.pad(options["mask"], (0, keys.shape[1] - options["mask"].shape[-1]), value=-math.inf)
    hidden = (options.get("causal", True) & (distance < 0)) | (distance >= options.get("window", math.inf))
    terms.masked_fill_(hidden, -math.inf)
    if cap:  # as a term that takes each score to its capped value
        scores = scale * queries @ keys.repeat_interleave(heads // len(keys), 0).mT
        terms += cap * (scores / cap).tanh() - scores
    if "sinks" in options:  # as one more position, whose key and value are zeros
        terms = torch.cat([terms, options["sinks"][:, None, None].expand(heads, tokens, 1)], -1)
        keys, values = (functional.pad(part, (0, 0, 0, 1)) for part in (keys, values))
    return functional.scaled_dot_product_attention(queries, keys, values, terms, scale=scale, enable_gqa=True)


@pytest.mark.parametrize(("format", "size"), [("F16", 64), ("Q8_0", 64), ("Q8_0", 80)])
@pytest.mark.parametrize(
    "names", ["", "scale", "causal", "window", "soft_cap", "alibi_max_bias", "mask", "sinks", "causal lengths", "all"]
)
def test_attention(format, size, names):
    tokens, heads, kv_heads, stored = 5, 6, 2, 150
    pages, starts = torch.tensor([[4, 0, 2], [1, 5, 3]]), torch.tensor([131, 61])
    keys, values = (normal(2, stored, kv_heads, size).float() for _ in range(2))
    cache = quern.KvCache(6, kv_heads, size, format=format, device="reference")
    for first, end in ((0, 70), (70, stored)):
        quern.store_kv(keys[:, first:end], values[:, first:end], cache, pages, torch.tensor([first, first]))

    mask = normal(heads, tokens, 100)
    mask[:, 0] = -math.inf  # a query that sees no key
    every = {"scale": 0.25, "causal": False, "window": 40, "soft_cap": 2, "alibi_max_bias": 8, "mask": mask}
    every |= {"sinks": normal(heads) + 3, "lengths": torch.tensor([stored, 30])}
    options = every if names == "all" else {name: every[name] for name in names.split()}
    queries = normal(2, tokens, heads, size)
    actual = quern.attention(queries, cache, pages, starts, **options)
    for s, length in enumerate(options.get("lengths", starts + tokens)):
        cached = (as_cached(part[s, :length], format).transpose(0, 1) for part in (keys, values))
        expected = attention_by_pytorch(queries[s].transpose(0, 1), *cached, starts[s], options)
        check(actual[s], expected.transpose(0, 1), stored * FLOAT32 if "alibi_max_bias" in options else 1e-12)
