#!/usr/bin/env python3
"""Measure what a call from Python adds to the same call from C++, in microseconds.

    PYTHONPATH=build/python bench/python_calls.py

`whole` is a call on one token that returns a new array, with its kernel or its launch. `added` bounds Python's part of
that from above. It is a call on no tokens with `out=`, which C++ ends after its checks, plus the time that allocating
the one token's result adds. Each figure is the least of 20 means over 200 calls.
"""

import argparse
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import quern
from quern.torch import Linear

CALLS = {
    "silu": "quern.silu(x, out=out)",
    "add": "quern.add(x, row, out=out)",
    "rms_norm": "quern.rms_norm(x, row, row, epsilon=1e-6, out=out)",
    "rope": "quern.rope(x, start, layout='half_split', out=out)",
    "matmul": "quern.matmul(weights, x, row, out=out)",
    "attention": "quern.attention(x, cache, pages, start, mask=row, sinks=sinks, lengths=lengths, out=out)",
}
WIDTH = 64


def microseconds(statement: str, names: dict[str, Any], device: str) -> float:
    # The GPU catches up before each run, so that no launch waits for room in the queue.
    timer = timeit.Timer(statement, torch.cuda.synchronize if device == "cuda" else "pass", globals=names)
    return min(timer.repeat(20, 200)) / 200 * 1e6


def measure(kind: str, device: str, convert: Callable[[Any], Any]) -> None:
    def ones(*shape: int) -> Any:  # noqa: ANN401
        return convert(np.ones(shape, np.float32))

    blocks = quern.Blocks(np.ones((WIDTH, WIDTH), np.float16))
    cache = quern.KvCache(1, 1, WIDTH, device=device)
    pages, start, lengths = (convert(np.array(value)) for value in ([[0]], [0], [1]))
    quern.store_kv(ones(1, 1, 1, WIDTH), ones(1, 1, 1, WIDTH), cache, pages, start)
    names = {"quern": quern, "row": ones(WIDTH), "sinks": ones(1), "weights": quern.Weights(blocks, device)}
    names |= {"cache": cache, "pages": pages, "start": start, "lengths": lengths}

    for name, statement in CALLS.items():
        one, none = ({"x": ones(1, tokens, 1, WIDTH), "out": ones(1, tokens, 1, WIDTH)} for tokens in (1, 0))
        whole = microseconds(statement, names | one | {"out": None}, device)
        allocation = max(whole - microseconds(statement, names | one, device), 0)
        added = microseconds(statement, names | none, device) + allocation
        print(f"| {kind} | {name} | {whole:.1f} | {added:.1f} |")
    if kind != "NumPy":
        names = {"linear": Linear(blocks, ones(WIDTH), device=device), "x": ones(1, 1, WIDTH)}
        print(f"| {kind} | Linear | {microseconds('linear(x)', names, device):.1f} | |")


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    print("| Arrays | Call | whole | added |\n|---|---|--:|--:|")
    measure("NumPy", "cpu", np.asarray)
    measure("PyTorch, CPU", "cpu", torch.from_numpy)
    if torch.cuda.is_available():
        measure("PyTorch, CUDA", "cuda", lambda array: torch.from_numpy(array).cuda())


if __name__ == "__main__":
    main()
