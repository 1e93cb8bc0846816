"""Every format of Quern's decodes to the same floats as in the gguf package, or as its definition says."""

import functools

import gguf
import numpy as np
import pytest
import torch

import quern

FORMATS = quern.formats()
# Those that predate GGUF: the type of the fields, and whether there is a minimum after the scale.
FIRST_GENERATION = {"Q4_0_V1": ("<f4", False), "Q4_1_V1": ("<f4", True), "Q4_2": ("<f2", False), "Q4_3": ("<f2", True)}


@functools.cache
def byte_products():
    """The multiplication table of the field of 256 elements."""
    table = np.zeros((256, 256), np.int32)
    shifted = np.arange(256)
    for bit in range(8):
        table ^= np.outer(np.arange(256) >> bit & 1, shifted)
        shifted = shifted << 1 ^ (shifted >> 7) * 0x11B
    return table.astype(np.uint8)


def covering_blocks(size):
    """65,536 blocks, in which any two bytes take every pair of values: byte j of block (a, b) is a + b j in that field.

    No codebook index, sign pattern or F16 field spans more than two bytes, so each takes all its values in each place.
    """
    lines = np.arange(256, dtype=np.uint8)[:, None, None] ^ byte_products()[:, :size]
    return lines.reshape(-1, size) ^ np.random.default_rng(0).integers(0, 256, size, np.uint8)


def first_generation(blocks, field, has_minimum):
    head = np.dtype(field).itemsize * (1 + has_minimum)
    fields = blocks[:, :head].copy().view(field).astype(np.float32)
    codes = (
        np.stack([blocks[:, head:] & 15, blocks[:, head:] >> 4], axis=-1).reshape(len(blocks), -1).astype(np.float32)
    )
    return codes * fields[:, :1] + fields[:, 1:] if has_minimum else (codes - 8) * fields


@pytest.fixture(scope="module", params=FORMATS)
def case(request):
    format = FORMATS[request.param]
    blocks = covering_blocks(format.block_bytes)
    with np.errstate(all="ignore"):
        if format.is_in_gguf:
            expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType[format.name])
        else:
            expected = first_generation(blocks, *FIRST_GENERATION[format.name])
    return format.name, blocks, expected


def test_the_blocks_cover_every_pair_of_bytes():
    blocks = covering_blocks(max(format.block_bytes for format in FORMATS.values())).astype(np.int32)
    for other in range(1, blocks.shape[1]):
        assert np.bincount(blocks[:, other // 2] << 8 | blocks[:, other]).max() == 1


def test_reference(case):
    name, blocks, expected = case
    np.testing.assert_array_equal(quern.dequantize(quern.Blocks(blocks, name), device="reference"), expected)


def test_device(case, device):
    name, blocks, expected = case
    weights = quern.dequantize(quern.Blocks(torch.from_numpy(blocks).to(device), name))
    np.testing.assert_array_equal(weights.cpu(), expected)


def test_a_file_gives_each_tensor_its_format_and_bytes(tmp_path):
    written = {
        name: covering_blocks(f.block_bytes)[:24].reshape(2, 3, -1) for name, f in FORMATS.items() if f.is_in_gguf
    }
    writer = gguf.GGUFWriter(tmp_path / "all.gguf", "none")
    for name, blocks in written.items():
        writer.add_tensor(name, blocks, raw_dtype=gguf.GGMLQuantizationType[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    tensors = quern.read_gguf(tmp_path / "all.gguf").tensors
    assert tensors.keys() == written.keys()
    for name, blocks in tensors.items():
        weights_in_a_block, _ = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
        assert (blocks.format, blocks.shape) == (name, (2, 3, 4 * weights_in_a_block))
        np.testing.assert_array_equal(blocks.data, written[name])
