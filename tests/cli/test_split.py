import gguf
import numpy as np


def test_a_model_that_the_gguf_package_splits_gives_the_same_logits(quern, model, tmp_path):
    whole = gguf.GGUFReader(model)
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama", split_max_tensors=5, small_first_shard=True)
    for name, field in whole.fields.items():
        if name.startswith("llama."):
            writer.add_key_value(name, field.contents(), field.types[0])
    for tensor in whole.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    def logits(path):
        quern("logits", path, "--tokens", "1,2,3", "--output", tmp_path / "logits.npy")
        return np.load(tmp_path / "logits.npy")

    first = tmp_path / "m-00001-of-00004.gguf"
    assert np.array_equal(logits(first), logits(model))
    (tmp_path / "m-00003-of-00004.gguf").unlink()
    assert "shard 3 of the model's 4 is missing" in quern("inspect", first, code=1).stderr
