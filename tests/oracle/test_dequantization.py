"""Every format decodes to the same floats as in the gguf package."""

import gguf
import numpy as np
import pytest

WIDTH = 256
FORMATS = ["F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
FORMATS += ["IQ4_NL", "IQ4_XS"]


def random_matrix(kind):
    """WIDTH x WIDTH weights in blocks of random bits, less the blocks that hold an infinity or a NaN."""
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    count = WIDTH * WIDTH // block_weights
    blocks = np.random.default_rng(0).integers(0, 256, (2 * count, block_bytes), dtype=np.uint8)
    with np.errstate(invalid="ignore"):
        finite = np.isfinite(gguf.dequantize(blocks, kind)).all(axis=1)
    return blocks[finite][:count].reshape(WIDTH, -1)


def write_probe(path, matrix, kind):
    """A model whose last hidden state for token t is unit vector t, so that its logits are the matrix's column t."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(WIDTH)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(4)
    writer.add_layer_norm_rms_eps(1e-30)
    writer.add_tensor("token_embd.weight", np.eye(WIDTH, dtype=np.float32))
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.full(WIDTH, WIDTH**-0.5, np.float32))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.0.{name}.weight", np.zeros((WIDTH, WIDTH), np.float32))
    writer.add_tensor("output.weight", matrix, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("name", FORMATS)
def test_equals_the_gguf_package(quern, tmp_path, name):
    kind = gguf.GGMLQuantizationType[name]
    matrix = random_matrix(kind)
    write_probe(tmp_path / "probe.gguf", matrix, kind)
    logits = quern.logits(tmp_path / "probe.gguf", range(WIDTH))
    np.testing.assert_array_equal(logits.T, gguf.dequantize(matrix, kind))
