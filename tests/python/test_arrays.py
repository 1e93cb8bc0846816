"""How arrays go in and come out. The conformance suite judges the arithmetic."""

import gc
import sys
import threading
import tracemalloc

import gguf
import numpy as np
import pytest
import torch

import quern

# These don't read x, or give indexes, or have a float32 operand too.
OTHER_TYPES = ["dequantize", "get_rows", "argmax", "add", "mul", "div", "gated_silu", "gated_gelu"]


def as_double(array):
    return torch.as_tensor(array).cpu().double()


def check_calls(calls, x, device, convert):
    expected = calls("reference", np.asarray)
    for name, call in calls(device, convert).items():
        result = call(x, None)
        assert type(result) is type(x), name
        assert result.device == x.device, name
        if name not in OTHER_TYPES:
            assert result.dtype == x.dtype, name
        wanted = as_double(expected[name](as_double(x if torch.is_tensor(x) else x.copy()).numpy(), None))
        # BF16 has 8 bits, and so have the CPU's inputs to quantized weights.
        torch.testing.assert_close(as_double(result), wanted, rtol=2**-7, atol=2**-5, msg=name)

        out = convert(np.full((*result.shape, 2), -7, int if name == "argmax" else np.float32))
        view = out[..., 1]
        assert call(x, view) is view, name
        torch.testing.assert_close(as_double(view), wanted, rtol=2**-7, atol=2**-5, msg=name)
        assert (out[..., 0] == -7).all(), name


def test_every_operation_has_a_call(calls):
    functions = {name for name in dir(quern) if name.islower() and name[0] != "_" and callable(getattr(quern, name))}
    assert functions - {"formats", "read_gguf", "set_threads", "store_kv"} == calls("reference", np.asarray).keys()


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_numpy(calls, dtype):
    x = torch.randn(3, 2, 4, 128).numpy().astype(dtype).transpose(1, 0, 2, 3)[:, ::-1, :, ::-2]
    x.flags.writeable = False
    check_calls(calls, x, "cpu", np.asarray)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_torch(calls, device, dtype):
    x = torch.randn(3, 1, 64, 5).to(device, dtype).permute(1, 0, 3, 2)[:, :, 1:].expand(2, -1, -1, -1)
    check_calls(calls, x, device, lambda array: torch.tensor(array, device=device))


def test_work_in_place(device):
    x = torch.arange(6.0, device=device).view(2, 3)
    quern.add(x[:, 1], x[:, 0], out=x[:, 1])
    assert x.tolist() == [[0, 1, 2], [3, 7, 5]]


def test_result_types():
    half, brain = torch.ones(2, dtype=torch.float16), torch.ones(2, dtype=torch.bfloat16)
    assert quern.add(half, brain).dtype == quern.concat([half, brain]).dtype == torch.float32
    assert quern.add(np.ones(2, np.float16), brain).dtype == np.float32
    assert quern.copy(half, dtype=torch.bfloat16).dtype == torch.bfloat16
    assert quern.copy(np.ones(2, np.float32), dtype="float16").dtype == np.float16
    assert quern.copy(np.array(1 << 60)).item() == 1 << 60
    assert quern.silu(np.ones((0, 3), np.float32)).shape == (0, 3)
    assert quern.silu(half).resize_(100).shape == (100,)  # an ordinary tensor


def test_arrays_are_not_copied_or_kept():
    x = np.ones((1024, 1024), np.float32).T
    references = sys.getrefcount(x)
    tracemalloc.start()
    for _ in range(3):
        quern.scale(x, 2, out=x)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10_000
    assert sys.getrefcount(x) == references
    assert (x == 8).all()


def test_a_mapped_file_is_read_and_never_written(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(4, dtype=np.float32))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    assert quern.scale(mapped, 2).tolist() == [0, 2, 4, 6]
    with pytest.raises(quern.Error, match="scale: out is read-only"):
        quern.scale(mapped, 2, out=mapped)


def test_other_threads_run_during_a_call():
    x = np.ones(1 << 22, np.float32)
    interval, thread = (
        sys.getswitchinterval(),
        threading.Thread(target=lambda: quern.silu(x, out=x, device="reference")),
    )
    sys.setswitchinterval(1000)  # so that this thread goes on only if the other lets go of the GIL
    try:
        thread.start()
        was_unfinished = x[-1] == 1
        thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert was_unfinished
    assert x[-1] != 1


def test_thread_counts_give_the_same_bits(quantized):
    weights, x = quern.Weights(quantized(512, 256)[0]), torch.randn(40, 256)
    expected = quern.matmul(weights, x)
    try:
        quern.set_threads(3)
        assert torch.equal(quern.matmul(weights, x), expected)
    finally:
        quern.set_threads(0)


ROW = np.ones(4, np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quern.silu(np.ones(4)), "silu: out is F64, which only the reference device takes"),
        (lambda: quern.silu(np.ones(4, bool)), "silu: x is bool, which Quern doesn't take"),
        (lambda: quern.silu(np.ones(4, np.uint8)), "silu: x is uint8"),
        (lambda: quern.silu(ROW.astype(">f4")), "silu: x can't be shared: .*byte order"),
        (lambda: quern.silu(np.ones(9, np.uint8)[1:].view(np.float32)), "silu: x is at .* isn't aligned to 4"),
        (lambda: quern.silu(ROW.reshape(1, 1, 1, 1, 4)), "silu: x has 5 dimensions, but the most is 4"),
        (lambda: quern.silu(torch.ones(4).to_sparse()), "silu: x can't be shared"),
        (lambda: quern.silu(torch.ones(4, device="meta")), "silu: x .*meta"),
        (lambda: quern.silu(torch.ones(4, dtype=torch.cfloat).conj().imag), "silu: x is a lazily negated view"),
        (lambda: quern.silu(torch.ones(4, requires_grad=True)), "silu: x requires a gradient"),
        (lambda: quern.silu(ROW, out=torch.ones(1).expand(4)), "silu: out overlaps itself"),
        (lambda: quern.silu(ROW, out=ROW[::-1]), "silu: out overlaps x"),
        (lambda: quern.silu(ROW, device="cuda:0"), "silu: the arrays are on cpu, but the call is on cuda:0"),
        (lambda: quern.silu(ROW, device="tpu"), "unknown device 'tpu'"),
        (lambda: quern.add(ROW, ROW[:3]), r"add: the shapes \[4\] and \[3\] don't broadcast together"),
        (lambda: quern.copy(ROW, dtype="float16", out=ROW), "copy: out has its own type"),
        (lambda: quern.concat([]), "concat: there are no parts"),
        (lambda: quern.concat([ROW, ROW[None]]), r"concat: part 1 has the shape \[1, 4\]"),
        (lambda: quern.top_k(ROW, 5), "top_k: k is 5, but must be from 0 to 4"),
        (lambda: quern.argmax(np.array(1, np.float32)), r"argmax: x has the shape \[\]"),
        (lambda: quern.rope(ROW, ROW, layout="neox"), "rope: the layout is 'neox'"),
        (lambda: quern.Blocks(np.ones(34, np.uint8)), "Blocks: data is uint8, so it needs a format"),
        (lambda: quern.Blocks(np.ones(35, np.uint8), "q8_0"), "rows of 35 bytes, but a block of Q8_0 has 34"),
        (lambda: quern.Blocks(np.ones(68, np.uint8)[::2], "Q8_0"), "the bytes of a row of data are 2 apart"),
        (lambda: quern.Blocks(ROW, "Q8_0"), "Blocks: data is F32, but blocks of Q8_0 come as uint8"),
        (lambda: quern.matmul(quern.Weights(quern.Blocks(ROW[None])), ROW, accumulate=True), "needs an `out`"),
        (lambda: quern.KvCache(1, 1, 64, format="Q4_0"), "KvCache: the format is Q4_0, but must be F16 or Q8_0"),
        (lambda: quern.set_threads(-1), "set_threads: threads is -1"),
        (lambda: quern.read_gguf(b"/absent/\xff.gguf"), r"/absent/\\xff.gguf: "),
    ],
)
def test_errors(call, message):
    with pytest.raises(quern.Error, match=message):
        call()


def test_only_arrays_are_taken():
    with pytest.raises(TypeError, match="add: b must be a NumPy array or a PyTorch tensor, not list"):
        quern.add(ROW, [1.0])


def test_parameters_are_taken_where_no_gradient_is_wanted():
    with torch.no_grad():
        assert quern.scale(torch.nn.Parameter(torch.ones(2)), 2).tolist() == [2, 2]
    with torch.inference_mode():
        assert quern.scale(torch.ones(2), 2, out=torch.empty(2)).tolist() == [2, 2]


def test_autograd_notices_an_overwritten_tensor():
    saved = torch.ones(2)
    loss = (torch.ones(2, requires_grad=True) * saved).sum()
    quern.scale(saved, 2, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_floats_are_blocks_with_any_strides():
    values = torch.randn(6, 10).bfloat16().T[:, ::2]
    blocks = quern.Blocks(values)
    assert (blocks.format, blocks.shape) == ("BF16", (10, 3))
    assert torch.equal(quern.dequantize(blocks), values.float())


def test_a_files_tensors_are_views_that_outlive_it(model):
    file = quern.read_gguf(model)
    assert file.metadata["llama.embedding_length"] == 512
    assert file.metadata["tokenizer.ggml.add_space_prefix"] is False
    assert file.metadata["tokenizer.ggml.tokens"][:2] == ["<unk>", "<s>"]
    blocks = file.tensors["output.weight"]
    del file
    gc.collect()

    assert repr(blocks) == "<quern.Blocks F16 (259, 512)>"
    assert not blocks.data.flags.writeable
    assert not blocks.data.flags.owndata
    stored = next(tensor for tensor in gguf.GGUFReader(model).tensors if tensor.name == "output.weight")
    np.testing.assert_array_equal(quern.dequantize(blocks), stored.data)
