#!/usr/bin/env python3
"""Print how far Quern's and llama.cpp's logits are from an exact run of the same GGUF files.

    bench/accuracy.py --peer llama.cpp/build/bin --text FILE --device cpu MODEL.gguf ...

Exits with 1 if Quern's mean KL divergence is higher than llama.cpp's for a file with quantized tensors.
Needs only numpy.
"""

import argparse
import ctypes
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Logits: TypeAlias = NDArray[np.float32]  # positions x vocabulary

PEER_CONTEXT = 512  # llama.cpp's default, which is also its largest single pass


class Settings(ctypes.Structure):
    """Room for either of llama.cpp's parameter structs. Its defaults go back untouched, so no layout is assumed."""

    _fields_ = (("opaque", ctypes.c_uint64 * 128),)


class Batch(ctypes.Structure):
    _fields_ = (
        ("n_tokens", ctypes.c_int32),
        ("token", ctypes.POINTER(ctypes.c_int32)),
        ("embd", ctypes.c_void_p),
        ("pos", ctypes.c_void_p),
        ("n_seq_id", ctypes.c_void_p),
        ("seq_id", ctypes.c_void_p),
        ("logits", ctypes.POINTER(ctypes.c_int8)),
    )


class Peer:
    """llama.cpp on its default settings, through its C API."""

    def __init__(self, folder: Path, on_gpu: bool) -> None:
        if not on_gpu:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        # In order of dependence, so that the libraries work from wherever they have been copied.
        for name in ("ggml-base", "ggml-cpu", "ggml-cuda", "ggml"):
            for path in sorted(folder.resolve().glob(f"lib{name}.so*"))[:1]:
                ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
        libraries = sorted(folder.resolve().glob("libllama.so*"))
        if not libraries:
            sys.exit(f"{folder} has no libllama.so")
        self.library = ctypes.CDLL(str(libraries[0]))
        self.on_gpu = on_gpu
        self.log = bytearray()
        receiver = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)
        self.receive_log = receiver(lambda _level, text, _user: self.log.extend(text))
        self.call("log_set", None, self.receive_log, None)
        self.call("backend_init", None)

    def call(self, name: str, result: type | None, *arguments: object) -> Any:  # noqa: ANN401
        function = getattr(self.library, f"llama_{name}")
        function.restype = result
        return function(*arguments)

    def pointer(self, name: str, *arguments: object) -> ctypes.c_void_p:
        address = self.call(name, ctypes.c_void_p, *arguments)
        self.check(bool(address), f"llama_{name} failed")
        return ctypes.c_void_p(address)

    def check(self, holds: bool, problem: str) -> None:
        if not holds:
            sys.exit(f"{self.log[-2000:].decode(errors='replace')}\n{problem}")

    def loaded_quantized_tensors(self) -> bool:
        formats = set(re.findall(rb"- type +(\w+): +\d+ tensors", self.log))
        self.check(bool(formats), "llama.cpp didn't list the file's formats")
        return not formats <= {b"f32", b"f16", b"bf16"}

    def logits(self, path: Path, tokens: list[int], step: bool) -> Logits:
        self.log.clear()
        model = self.pointer("model_load_from_file", bytes(path), self.call("model_default_params", Settings))
        offloaded = re.search(rb"offloaded (\d+)/\1 layers to GPU", self.log)
        self.check(bool(offloaded) == self.on_gpu, "llama.cpp's layers aren't all on the chosen device")
        context = self.pointer("init_from_model", model, self.call("context_default_params", Settings))
        threads = len(os.sched_getaffinity(0))
        self.call("set_n_threads", None, context, threads, threads)
        vocabulary = self.call("vocab_n_tokens", ctypes.c_int32, self.pointer("model_get_vocab", model))

        rows = []
        for chunk in [[token] for token in tokens] if step else [tokens]:
            count = len(chunk)
            batch = Batch(count, (ctypes.c_int32 * count)(*chunk), logits=(ctypes.c_int8 * count)(*[1] * count))
            self.check(self.call("decode", ctypes.c_int32, context, batch) == 0, "llama_decode failed")
            for i in range(count):
                row = ctypes.string_at(self.pointer("get_logits_ith", context, i), 4 * vocabulary)
                rows.append(np.frombuffer(row, np.float32))
        self.call("free", None, context)
        self.call("model_free", None, model)
        return np.stack(rows)


def run_quern(binary: Path, *arguments: object) -> bytes:
    result = subprocess.run([binary.resolve(), *map(str, arguments)], capture_output=True, check=False)
    if result.returncode != 0:
        sys.exit(result.stderr.decode(errors="replace"))
    return result.stdout


def quern_logits(binary: Path, model: Path, tokens: list[int], device: str, step: bool) -> Logits:
    with tempfile.NamedTemporaryFile(suffix=".npy") as output:
        options = ["--device", device, "--output", output.name, *["--step"] * step]
        run_quern(binary, "logits", model, "--tokens", ",".join(map(str, tokens)), *options)
        logits: Logits = np.load(output.name)
    return logits


class Distance(NamedTuple):
    divergence: float  # mean over positions of KL(exact || measured), in nats
    error: float  # median over positions of |measured - exact| / |exact|


def distance(exact: Logits, measured: Logits) -> Distance:
    def log_softmax(logits: Logits) -> NDArray[np.float64]:
        shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
        return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))

    truth = log_softmax(exact)
    divergences = (np.exp(truth) * (truth - log_softmax(measured))).sum(axis=1)
    errors = np.linalg.norm(measured - exact, axis=1) / np.linalg.norm(exact, axis=1)
    return Distance(float(divergences.mean()), float(np.median(errors)))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL")
    parser.add_argument("--peer", required=True, type=Path, help="a llama.cpp build's folder with libllama.so")
    parser.add_argument("--text", required=True, type=Path, help="a text file, whose first tokens are the input")
    parser.add_argument("--count", type=int, default=256, help=f"tokens to use, at most {PEER_CONTEXT}")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--quern", type=Path, default=Path(__file__).resolve().parents[1] / "build/bin/quern")
    arguments = parser.parse_args()
    if not 1 <= arguments.count <= PEER_CONTEXT:
        parser.error(f"--count must be from 1 to {PEER_CONTEXT}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    peer = Peer(arguments.peer, on_gpu=arguments.device == "cuda")
    behind = []
    print("| File | Path | KL, Quern | KL, llama.cpp | Error, Quern | Error, llama.cpp |\n|---|---|--:|--:|--:|--:|")
    for model in arguments.models:
        tokens = json.loads(run_quern(arguments.quern, "tokenize", model, "--file", arguments.text))[: arguments.count]
        if len(tokens) < arguments.count:
            sys.exit(f"{arguments.text} has {len(tokens)} tokens, and --count is {arguments.count}")
        exact = quern_logits(arguments.quern, model, tokens, "reference", step=False)
        for path, step in (("prefill", False), ("decode", True)):
            ours = distance(exact, quern_logits(arguments.quern, model, tokens, arguments.device, step))
            theirs = distance(exact, peer.logits(model, tokens, step))
            print(
                f"| {model.stem} | {path} | {ours.divergence:.1e} | {theirs.divergence:.1e} "
                f"| {ours.error:.1e} | {theirs.error:.1e} |",
                flush=True,
            )
            if peer.loaded_quantized_tensors() and not ours.divergence <= theirs.divergence:
                behind.append(f"{model.stem} ({path})")
    if behind:
        sys.exit(f"Quern is further from the exact run than llama.cpp: {', '.join(behind)}")


if __name__ == "__main__":
    main()
