import copy
import io

import pytest
import torch
from torch.nn import functional

import quern
import quern.torch
from quern.torch import Linear


def check(actual, expected):
    """Results are near 1, and the CPU rounds inputs to 8 bits."""
    torch.testing.assert_close(actual.cpu().float(), expected, rtol=2**-7, atol=2**-5)


@pytest.mark.parametrize("leading", [(), (0,), (2, 0), (7,), (1, 3), (2, 1, 3, 2, 2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_equals_torch_linear(quantized, device, leading, dtype):
    (blocks, values), bias, x = quantized(5, 96), torch.randn(5), torch.randn(*leading, 96).to(dtype)
    result = Linear(blocks, bias).to(device, dtype)(x.to(device))
    assert (result.dtype, result.device.type) == (dtype, device)
    check(result, functional.linear(x.float(), values, bias))


def test_over_a_files_tensors(model, device):
    tensors = quern.read_gguf(model).tensors
    linear = Linear(tensors["blk.0.ffn_up.weight"], tensors["output_norm.weight"], device=device)
    values, x = torch.from_numpy(quern.dequantize(tensors["blk.0.ffn_up.weight"])), torch.randn(3, 512)
    check(linear(x.to(device)), x @ values.T + 1)
    assert torch.equal(linear.dequantize().cpu(), values)
    assert repr(linear) == "Linear(in_features=512, out_features=512, format=F16, bias=True)"


def test_gradients_reach_the_input_and_the_bias(quantized, device, monkeypatch):
    monkeypatch.setattr(quern.torch, "_WEIGHTS_AT_A_TIME", 2 * 64)
    (blocks, values), gradient = quantized(5, 64), torch.randn(2, 3, 5)
    linear = Linear(blocks, torch.randn(5), device=device).requires_grad_()
    x = torch.randn(2, 3, 64, device=device, requires_grad=True)
    linear(x).backward(gradient.to(device))
    torch.testing.assert_close(x.grad.cpu(), gradient @ values)
    torch.testing.assert_close(linear.bias.grad.cpu(), gradient.sum((0, 1)))


def test_a_result_may_be_changed_in_place_under_autograd(quantized):
    (blocks, values), x = quantized(5, 64), torch.randn(2, 3, 64, requires_grad=True)
    Linear(blocks)(x).mul_(2).sum().backward()
    torch.testing.assert_close(x.grad, 2 * values.sum(0).expand(2, 3, 64))


def test_later_changes_to_the_source_reach_nothing(quantized):
    (blocks, values), bias = quantized(5, 64), torch.ones(5)
    linear = Linear(blocks, bias)
    blocks.data[:] = 0
    bias.zero_()
    linear.state_dict()["weight_q8_0"].zero_()
    assert torch.equal(linear.dequantize(), values)
    assert linear.bias.tolist() == [1] * 5


def test_copies_are_independent(quantized):
    first, second, x = (
        Linear(quantized(5, 64)[0], torch.randn(5)),
        Linear(quantized(5, 64)[0], torch.randn(5)),
        torch.randn(64),
    )
    expected, twin = first(x), copy.deepcopy(first)
    assert torch.equal(twin(x), expected)
    twin.load_state_dict(second.state_dict())
    assert torch.equal(twin(x), second(x))
    assert torch.equal(first(x), expected)


def test_saving_and_loading(quantized):
    first, second = (torch.nn.Sequential(Linear(quantized(5, 64)[0])) for _ in range(2))
    x = torch.randn(64)

    def reloaded(value, **options):
        torch.save(value, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), **options)

    assert torch.equal(reloaded(first, weights_only=False)(x), first(x))
    second.load_state_dict(reloaded(first.state_dict()))
    assert torch.equal(second(x), first(x))


def test_a_state_of_another_kind_is_refused(quantized):
    linear, dense = Linear(quantized(5, 64)[0]), torch.nn.Linear(64, 5, bias=False)
    for target, source, message in [
        (linear, dense, 'Missing.*"weight_q8_0"'),
        (dense, linear, 'Missing.*"weight"'),
        (linear, Linear(quern.Blocks(torch.ones(5, 34).half())), 'Unexpected.*"weight_f16"'),
        (linear, Linear(quantized(6, 64)[0]), r"\[6, 68\], but must be uint8 \[5, 68\]"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            target.load_state_dict(source.state_dict())


def test_refusals(quantized):
    linear, x = Linear(quantized(5, 64)[0]), torch.randn(2, 64)
    for call, message in [
        (lambda: linear(x[:, :60]), "matmul: x has 60 columns, but the weights have 64"),
        (lambda: linear.to("meta"), "unknown device 'meta'"),
        (lambda: setattr(linear, "weight", torch.nn.Parameter(x)), "the weights are frozen"),
        (lambda: Linear(quantized(2, 5, 64)[0]), "its rank must be 2"),
        (lambda: Linear(quantized(5, 64)[0], torch.ones(1)), r"bias has the shape \[1\], but must be \[5\]"),
    ]:
        with pytest.raises(quern.Error, match=message):
            call()
    assert linear(x).shape == (2, 5)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch can't trace")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_tracing_is_refused(quantized):
    with pytest.raises(quern.Error, match="is being traced"):
        torch.jit.trace(Linear(quantized(5, 64)[0]), torch.randn(2, 64))


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_torch_compile_runs_it_between_graphs(quantized):
    model = torch.nn.Sequential(torch.nn.Tanh(), Linear(quantized(5, 64)[0]), torch.nn.Tanh())
    compiled = torch.compile(model, backend="eager")
    for x in torch.randn(2, 3, 4, 64):
        assert torch.equal(compiled(x), model(x))
