"""Operations take part in PyTorch's streams, graphs and memory."""

import numpy as np
import pytest
import torch

import quern
from quern.torch import Linear

pytestmark = pytest.mark.usefixtures("cuda")


@pytest.fixture
def cuda_calls(calls):
    made = calls("cuda", lambda array: torch.tensor(array, device="cuda"))
    torch.cuda.synchronize()
    return made


def random_input():
    return torch.randn(2, 3, 4, 64, device="cuda")


def test_work_is_queued_on_the_current_stream(cuda_calls):
    source, x = random_input(), random_input()
    expected = {name: call(source, None) for name, call in cuda_calls.items()}
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        for call in cuda_calls.values():  # so that PyTorch has memory for this stream, and needn't wait for more
            call(x, None)
        torch.cuda._sleep(10**9)
        x.copy_(source)
        results = {name: call(x, None) for name, call in cuda_calls.items()}
        assert not stream.query(), "a call waited for the GPU"
    stream.synchronize()
    for name, result in results.items():
        assert torch.equal(result, expected[name]), name


def test_a_graph_replays_every_operation(cuda_calls, quantized):
    linear = Linear(quantized(48, 64)[0], torch.randn(48), device="cuda")
    cuda_calls["Linear"] = lambda x, out: linear(x)
    x = random_input()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # with no call before, to warm up
        results = {name: call(x, None) for name, call in cuda_calls.items()}
    for _ in range(2):
        x.copy_(random_input())
        graph.replay()
        for name, call in cuda_calls.items():
            assert torch.equal(results[name], call(x, None)), name


def test_the_result_is_the_only_allocation():
    x = torch.ones(1024, 1024, device="cuda").T
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    quern.scale(x, 2, out=x)
    assert torch.cuda.max_memory_allocated() == before
    result = quern.scale(x, 2)
    assert torch.cuda.max_memory_allocated() == before + result.nbytes
    assert (result == 4).all()
    del result
    assert torch.cuda.memory_allocated() == before


def test_weights_wait_for_blocks_that_a_stream_is_writing():
    values, x = torch.zeros(16, 64, device="cuda", dtype=torch.float16), torch.ones(64, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        weights = quern.Weights(quern.Blocks(values.fill_(1)))
    assert weights.device == "cuda:0"
    assert quern.matmul(weights, x).tolist() == [64] * 16


def test_pinned_memory_is_the_hosts():
    assert quern.scale(torch.ones(2).pin_memory(), 2).device.type == "cpu"


def test_devices_do_not_mix():
    x = torch.ones(2, device="cuda")
    with pytest.raises(quern.Error, match="add: b is on cpu, but the call is on cuda:0"):
        quern.add(x, np.ones(2, np.float32))
    with pytest.raises(quern.Error, match="silu: the arrays are on cuda:0, but the call is on reference"):
        quern.silu(x, device="reference")


def test_linear_moves_between_devices(quantized, tmp_path):
    model, x = torch.nn.Sequential(Linear(quantized(48, 64)[0], torch.randn(48))), torch.randn(3, 64)
    on_cpu = model(x)
    on_gpu = model.cuda()(x.cuda())
    torch.testing.assert_close(on_gpu.cpu(), on_cpu, rtol=0, atol=2**-5)
    torch.save(model, tmp_path / "model.pt")
    assert torch.equal(torch.load(tmp_path / "model.pt", weights_only=False)(x.cuda()), on_gpu)
    assert torch.equal(torch.load(tmp_path / "model.pt", "cpu", weights_only=False)(x), on_cpu)
    assert torch.equal(model.cpu()(x), on_cpu)
