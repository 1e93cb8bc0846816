#!/usr/bin/env python3
"""Time Quern's matmul on a GPU beside ggml's and cuBLAS's, and print a Markdown table for each shape.

    bench/compare_matmul.py PATH/TO/libggml-cuda.so 14336x4096 50257x768

A cell is Quern's microseconds, then the peer's. Quantized formats are held to ggml, and F16 and BF16 to cuBLAS through
PyTorch. Each side replays a CUDA graph over enough matrices that L2 doesn't help. cuBLAS's inputs and outputs have the
type of its weights, and the others' are F32.
"""

import argparse
import ctypes
import itertools
import json
import math
import operator
import statistics
import time
from collections.abc import Callable
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import torch

from compare import commas, print_row, run

QUANTIZED = "Q8_0 Q6_K Q5_K Q4_K Q4_0 Q4_1 MXFP4 IQ4_NL IQ4_XS Q3_K IQ3_S IQ3_XXS Q2_K IQ2_S IQ2_XS IQ2_XXS IQ1_M IQ1_S"
FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16}
ROUND_BYTES = 256 << 20
RANDOM = np.random.default_rng(0)


def matrices_for(size: int) -> int:
    return min(256, max(8, math.ceil(ROUND_BYTES / size)))


def microseconds(replay: Callable[[], object], products: int) -> float:
    """The first replays build the graph."""
    seconds = []
    for _ in range(6):
        start = time.perf_counter()
        replay()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[3:]) / products * 1e6


def time_cublas(name: str, rows: int, columns: int, token_counts: list[int]) -> list[float]:
    weights = torch.randn(matrices_for(2 * rows * columns), rows, columns, dtype=FLOATS[name], device="cuda")

    def time_tokens(tokens: int) -> float:
        x = torch.randn(tokens, columns, dtype=weights.dtype, device="cuda")
        out = x @ weights[0].T
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for matrix in weights:
                torch.mm(x, matrix.T, out=out)

        def replay() -> None:
            graph.replay()
            torch.cuda.synchronize()

        return microseconds(replay, len(weights))

    return [time_tokens(tokens) for tokens in token_counts]


class ContextOptions(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("memory", c_void_p), ("has_no_data", c_bool))


class Ggml:
    def __init__(self, path: Path) -> None:
        self.library = ctypes.CDLL(str(path))
        self.backend = self.call("backend_cuda_init", c_int(0))

    def call(self, name: str, *arguments: object) -> c_void_p:
        function = getattr(self.library, f"ggml_{name}")
        function.restype = c_void_p
        return c_void_p(function(*arguments))

    def type_named(self, name: str) -> int:
        names = (ctypes.string_at(self.call("type_name", number)).decode().upper() for number in itertools.count())
        return operator.indexOf(names, name)

    def new_context(self) -> c_void_p:
        return self.call("init", ContextOptions(16 << 20, None, True))

    def new_matrix(self, context: c_void_p, name: str, rows: int, columns: int) -> c_void_p:
        return self.call("new_tensor_2d", context, self.type_named(name), c_int64(columns), c_int64(rows))

    def allocate(self, context: c_void_p, tensors: list[c_void_p], contents: bytes) -> c_void_p:
        buffer = self.call("backend_alloc_ctx_tensors", context, self.backend)
        for tensor in tensors:
            self.call("backend_tensor_set", tensor, contents, c_size_t(0), c_size_t(len(contents)))
        return buffer

    def time(self, name: str, rows: int, columns: int, token_counts: list[int]) -> list[float]:
        size = rows * (self.call("row_size", self.type_named(name), c_int64(columns)).value or 0)
        stored = self.new_context()
        weights = [self.new_matrix(stored, name, rows, columns) for _ in range(matrices_for(size))]
        # Without this bit, any two bytes are a finite F16.
        blocks = np.frombuffer(RANDOM.bytes(size), np.uint8) & 0xBF
        stored_buffer = self.allocate(stored, weights, blocks.tobytes())
        times = [self.time_tokens(weights, columns, tokens) for tokens in token_counts]
        self.call("backend_buffer_free", stored_buffer)
        self.call("free", stored)
        return times

    def time_tokens(self, weights: list[c_void_p], columns: int, tokens: int) -> float:
        context = self.new_context()
        x = self.new_matrix(context, "F32", tokens, columns)
        graph = self.call("new_graph", context)
        for matrix in weights:
            self.call("build_forward_expand", graph, self.call("mul_mat", context, matrix, x))
        buffer = self.allocate(context, [x], RANDOM.random(tokens * columns, np.float32).tobytes())
        result = microseconds(lambda: self.call("backend_graph_compute", self.backend, graph), len(weights))
        self.call("backend_buffer_free", buffer)
        self.call("free", context)
        return result


def compare_shape(args: argparse.Namespace, ggml: Ggml, shape: str) -> None:
    rows, columns = map(int, shape.split("x"))
    names = {name: f"matmul {name} {shape} tokens" for name in args.formats}
    options: dict[str, object] = {
        "--shape": shape,
        "--tokens": commas(args.tokens),
        "--filter": ",".join(names.values()),
    }
    report = json.loads(run(args.quern, ["bench", "--ops", "--json", "--device", "cuda"], options))
    own = {row["name"]: row["seconds"] * 1e6 for row in report["rows"]}
    print_row([shape, *(f"{tokens:,}" for tokens in args.tokens)])
    print_row(["---", *["--:"] * len(args.tokens)])
    ratios = []
    for name in args.formats:
        theirs = (time_cublas if name in FLOATS else ggml.time)(name, rows, columns, args.tokens)
        pairs = [(own[f"{names[name]} {tokens}"], peer) for tokens, peer in zip(args.tokens, theirs, strict=True)]
        print_row([name, *(" / ".join(f"{us:.{1 if us < 100 else 0}f}" for us in pair) for pair in pairs)])
        ratios += [peer / quern for quern, peer in pairs if name not in FLOATS]
    if ratios:
        print(
            f"\nQuantized: {statistics.geometric_mean(ratios):.2f} times ggml's speed in the geometric mean, at least "
            f"{min(ratios):.2f}, and slower in {sum(ratio < 1 for ratio in ratios)} of {len(ratios)} cells.\n"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", type=Path, help="ggml's CUDA library, built for this machine")
    parser.add_argument("shapes", nargs="+", metavar="ROWSxCOLUMNS")
    parser.add_argument("--quern", type=Path, default=Path(__file__).parent.parent / "build/bin/quern")
    parser.add_argument("--formats", nargs="+", default=[*FLOATS, *QUANTIZED.split()])
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 4, 8, 16, 32, 64, 512, 2048])
    args = parser.parse_args()
    args.quern = args.quern.absolute()
    ggml = Ggml(args.peer.absolute())
    for shape in args.shapes:
        compare_shape(args, ggml, shape)


if __name__ == "__main__":
    main()
