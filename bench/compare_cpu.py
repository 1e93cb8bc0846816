#!/usr/bin/env python3
"""Measure Quern on the CPU beside llama.cpp and ik_llama.cpp, and print a Markdown table with a row for each model.

    bench/compare_cpu.py --llama PATH/TO/llama-bench --ik PATH/TO/llama-bench --threads 2 *.gguf

The engines take turns, and each figure is an engine's best, since other work on a machine can only slow a run. Both
peers have flash attention, and ik_llama.cpp runs with and without run-time repacking. --start measures the time to
the first token and peak memory instead.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from compare import print_row, run

MB = 1e6


class Rates(NamedTuple):
    """Tokens a second, or 0 for work that wasn't done."""

    decode: float = 0
    prefill: float = 0


def best(runs: Iterable[Rates]) -> Rates:
    return Rates(*map(max, zip(*runs, strict=True)))


def quern_rates(args: argparse.Namespace, model: Path) -> Rates:
    def rate(kind: str, options: dict[str, object]) -> float:
        options = {"--device": "cpu", "--threads": args.threads, "--repeat": 1} | options
        return float(json.loads(run(args.quern, ["bench", model, "--json"], options))[f"{kind}_tokens_per_s"])

    return Rates(
        args.decode and rate("decode", {"--prompt": 0, "--generate": args.decode, "--depth": args.depth}),
        args.prefill and rate("prefill", {"--prompt": args.prefill, "--generate": 0}),
    )


def peer_rates(args: argparse.Namespace, peer: Path, model: Path, options: dict[str, object]) -> Rates:
    options = {"-m": model, "-t": args.threads, "-fa": 1, "-r": 1, "-o": "json"} | options
    tests = json.loads(run(peer, [], options))
    return Rates(**{"decode" if test["n_gen"] else "prefill": test["avg_ts"] for test in tests})


def llama_rates(args: argparse.Namespace, model: Path) -> Rates:
    return peer_rates(args, args.llama, model, {"-p": args.prefill, "-n": args.decode, "-d": args.depth})


def ik_rates(args: argparse.Namespace, model: Path) -> Rates:
    work: dict[str, object] = {"-p": args.prefill, "-n": args.decode}
    if args.depth:
        work |= {"-n": 0, "-gp": f"{args.depth},{args.decode}"}
    try:
        return best(peer_rates(args, args.ik, model, work | {"-rtr": repack}) for repack in (0, 1))
    except SystemExit as failure:  # it lacks some formats
        print(failure, file=sys.stderr)
        return Rates()


def speed_row(args: argparse.Namespace, model: Path) -> dict[str, str]:
    engines = {"Quern": quern_rates, "llama.cpp": llama_rates} | ({"ik": ik_rates} if args.ik else {})
    turns = [{name: measure(args, model) for name, measure in engines.items()} for _ in range(args.repeat)]
    peers = {name: best(turn[name] for turn in turns) for name in engines}
    ours = peers.pop("Quern")
    row = {}
    for index, kind in enumerate(Rates._fields):
        if ours[index]:
            row[kind.capitalize()] = f"{ours[index]:,.1f}"
            for name, rates in peers.items():
                theirs = rates[index]
                row[f"{name}'s {kind}"] = f"{theirs:,.1f} ({ours[index] / theirs:.2f}x)" if theirs else "fails"
    return row


def seconds_and_bytes(command: list[object]) -> tuple[float, int]:
    """The time from the start of a process to its end, and its peak resident memory."""
    start = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"failed: {' '.join(map(str, command))}")
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def start_row(args: argparse.Namespace, model: Path) -> dict[str, str]:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as prompt:
        print(args.start, end="", file=prompt, flush=True)
        tokens = len(json.loads(run(args.quern, ["tokenize", model], {"--file": prompt.name})))
    ours = [args.quern, "run", model, "--raw", "--device", "cpu", "--threads", args.threads, "--max-tokens", 1]
    ours += ["--", args.start]
    theirs = [args.llama, "-m", model, "-t", args.threads, "-fa", 1, "-p", tokens, "-n", 0, "-r", 1, "--no-warmup"]
    row = {"Prompt (tokens)": f"{tokens:,}", "File (MB)": f"{model.stat().st_size / MB:,.0f}"}
    turns = [(seconds_and_bytes(ours), seconds_and_bytes(theirs)) for _ in range(args.repeat)]
    for name, runs in zip(("Quern", "llama.cpp"), zip(*turns, strict=True), strict=True):
        seconds, peaks = zip(*runs, strict=True)
        row |= {f"{name} (s)": f"{min(seconds):.2f}", f"{name} (MB)": f"{max(peaks) / MB:,.0f}"}
    return row


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("models", type=Path, nargs="+", help="GGUF files")
    add("--llama", type=Path, required=True, help="llama.cpp's llama-bench, built for this machine")
    add("--ik", type=Path, help="ik_llama.cpp's llama-bench, likewise")
    add("--quern", type=Path, default=Path(__file__).parent.parent / "build/bin/quern")
    add("--threads", type=int, required=True, help="for all three")
    add("--decode", type=int, default=128, help="tokens, or 0 for none (default: %(default)s)")
    add("--prefill", type=int, default=512, help="tokens, or 0 for none (default: %(default)s)")
    add("--depth", type=int, default=0, help="tokens in the cache before the decode; needs --prefill 0")
    add("--start", metavar="PROMPT", help="time processes that load a model, read this text and give one token")
    add("--repeat", type=int, default=3, help="turns of each engine (default: %(default)s)")
    args = parser.parse_args()
    for path in filter(None, (args.llama, args.ik, args.quern, *args.models)):
        if not path.is_file():
            parser.error(f"{path} is not a file")
    if min(args.threads, args.repeat, args.decode + args.prefill) < 1 or min(args.decode, args.prefill, args.depth) < 0:
        parser.error("a count is too small")
    if args.depth and args.prefill:
        parser.error("--depth needs --prefill 0")
    # A bare name would be looked up in PATH.
    args.llama, args.quern, args.ik = args.llama.absolute(), args.quern.absolute(), args.ik and args.ik.absolute()
    return args


def main() -> None:
    args = parse_arguments()
    for index, model in enumerate(args.models):
        row = {"Model": model.stem} | (start_row if args.start else speed_row)(args, model)
        if index == 0:
            print_row(row.keys())
            print_row(["---", *["--:"] * (len(row) - 1)])
        print_row(row.values())


if __name__ == "__main__":
    main()
