"""Quern's command line, and the outside programs and models that judge it."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest


class Quern:
    def __init__(self, binary, scratch):
        self.binary = binary
        self.scratch = scratch

    def run(self, *arguments):
        result = subprocess.run([self.binary, *map(str, arguments)], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def logits(self, model, tokens, device="reference", step=False):
        output = self.scratch / "logits.npy"
        options = ["--device", device, "--output", output, *["--step"] * step]
        self.run("logits", model, "--tokens", ",".join(map(str, tokens)), *options)
        return np.load(output)

    def tokenize(self, model, text):
        file = self.scratch / "text.txt"
        file.write_bytes(text.encode())
        return json.loads(self.run("tokenize", model, "--file", file))


@pytest.fixture
def quern(binary, tmp_path):
    return Quern(binary, tmp_path)


@pytest.fixture
def convert(tmp_path):
    """Turns a Hugging Face folder into a GGUF file with llama.cpp's converter."""
    converter = os.environ.get("QUERN_CONVERTER")
    if not converter:
        pytest.skip("QUERN_CONVERTER doesn't name llama.cpp's convert_hf_to_gguf.py")
    output = tmp_path / "converted.gguf"

    def run(folder, number_type):
        command = [sys.executable, converter, folder, "--outtype", number_type, "--outfile", output]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-2000:]
        return output

    yield run
    output.unlink(missing_ok=True)
