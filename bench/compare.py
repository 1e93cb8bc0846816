#!/usr/bin/env python3
"""Measure Quern beside llama.cpp, and print the two as a Markdown table.

    bench/compare.py PATH/TO/llama-bench 8b.gguf --device cuda --prefill 512 4096 --depth 0 8192

Each figure is the median of the repetitions. llama.cpp runs with flash attention and, for prefill, at its best
micro-batch size.
"""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

GB = 1e9
MICRO_BATCHES = {"cpu": [128, 512], "cuda": [512, 1024, 2048, 4096]}


@dataclass(frozen=True)
class Work:
    """A prefill or a decode."""

    prompt: int = 0
    generate: int = 0
    depth: int = 0

    def __str__(self) -> str:
        if self.prompt:
            return f"prefill {self.prompt:,}"
        return f"decode {self.generate:,}" + (f" at depth {self.depth:,}" if self.depth else "")


def run_json(program: Path, arguments: Iterable[object], options: dict[str, object]) -> Any:  # noqa: ANN401
    command = [str(word) for word in (program, *arguments, *(word for pair in options.items() for word in pair))]
    print(shlex.join(command), file=sys.stderr)
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode != 0:
        sys.exit(f"{result.stderr}{program} exited with {result.returncode}")
    return json.loads(result.stdout)


def commas(values: Iterable[int]) -> str:
    return ",".join(map(str, sorted(set(values))))


def run_quern(args: argparse.Namespace, model: Path, work: Work, threads: int) -> dict[str, Any]:
    options: dict[str, object] = {
        "--device": args.device,
        "--threads": threads,
        "--repeat": args.repeat,
        "--prompt": work.prompt,
        "--generate": work.generate,
        "--depth": work.depth,
    }
    return dict(run_json(args.quern, ["bench", model, "--json"], options))


def run_peer(args: argparse.Namespace, model: Path) -> list[dict[str, Any]]:
    """One launch for all decodes and one for all prefills, since llama-bench crosses the lists that it is given."""
    on_gpu = args.device == "cuda"
    common: dict[str, object] = {"-m": model, "-o": "json", "-fa": 1, "-r": args.repeat}
    if args.threads:
        common["-t"] = args.threads
    # A GPU build that is told to offload no layers would still send large products to the GPU.
    common |= {"-ngl": 999, "-dev": "CUDA0"} if on_gpu else {"-ngl": 0, "-dev": "none"}
    tests = []
    if args.decode:
        tests += run_json(args.peer, [], common | {"-p": 0, "-n": args.decode, "-d": commas(args.depth)})
    if args.prefill:
        sizes = [min(size, max(args.prefill)) for size in args.micro_batch or MICRO_BATCHES[args.device]]
        tests += run_json(
            args.peer, [], common | {"-p": commas(args.prefill), "-n": 0, "-b": max(sizes), "-ub": commas(sizes)}
        )
    return tests


def peer_rate(test: dict[str, Any]) -> float:
    return float(statistics.median(test["samples_ts"]))


def rows(args: argparse.Namespace, model: Path) -> Iterator[dict[str, str]]:
    works = [Work(generate=args.decode, depth=depth) for depth in args.depth if args.decode]
    works += [Work(prompt=prompt) for prompt in args.prefill]
    peer_tests = run_peer(args, model)
    for work in works:
        peer = max((t for t in peer_tests if Work(t["n_prompt"], t["n_gen"], t["n_depth"]) == work), key=peer_rate)
        report = run_quern(args, model, work, peer["n_threads"])
        rate = report["prefill_tokens_per_s" if work.prompt else "decode_tokens_per_s"]
        row = {
            "Model": model.stem,
            "Work": str(work),
            "Quern (tokens/s)": f"{rate:,.1f}",
            "llama.cpp (tokens/s)": f"{peer_rate(peer):,.1f}",
            "Ratio": f"{rate / peer_rate(peer):.2f}",
            "llama.cpp's micro-batch": f"{min(peer['n_ubatch'], work.prompt):,}" if work.prompt else "",
        }
        if args.device == "cuda":
            allowed = 1.05 * model.stat().st_size + report["kv_cache_bytes"] + GB
            row["Quern's memory (GB)"] = f"{report['device_memory_bytes'] / GB:.2f}"
            row["1.05 x file + KV + 1 GB"] = f"{allowed / GB:.2f}"
        yield row


def print_row(cells: Iterable[str]) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("peer", type=Path, help="llama-bench, built for this machine")
    add("models", type=Path, nargs="+", help="GGUF files")
    add("--quern", type=Path, default=Path(__file__).parent.parent / "build/bin/quern")
    add("--device", choices=MICRO_BATCHES, default="cpu")
    add("--decode", type=int, default=128, help="tokens to decode, or 0 for no decode rows (default: %(default)s)")
    add("--depth", type=int, nargs="+", default=[0], help="tokens in the cache, for each decode row (default: 0)")
    add("--prefill", type=int, nargs="*", default=[512], help="tokens, for each prefill row (default: 512)")
    add("--micro-batch", type=int, nargs="+", help=f"sizes for llama.cpp to try (default: {MICRO_BATCHES})")
    add("--threads", type=int, default=0, help="for both (default: as many as llama-bench picks)")
    add("--repeat", type=int, default=3, help="timed runs of each row (default: %(default)s)")
    args = parser.parse_args()
    for path in (args.peer, args.quern, *args.models):
        if not path.is_file():
            parser.error(f"{path} is not a file")
    if min([args.repeat, *args.prefill]) < 1 or min(args.threads, args.decode, *args.depth) < 0:
        parser.error("a count is too small")
    args.peer, args.quern = args.peer.absolute(), args.quern.absolute()  # a bare name would be looked up in PATH
    return args


def main() -> None:
    args = parse_arguments()
    # Rows are printed as they come, so that a run that is cut short keeps them.
    for index, row in enumerate(row for model in args.models for row in rows(args, model)):
        if index == 0:
            print_row(row.keys())
            print_row(["---", "---", *["--:"] * (len(row) - 2)])
        print_row(row.values())


if __name__ == "__main__":
    main()
