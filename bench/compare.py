#!/usr/bin/env python3
"""Measure Quern beside llama.cpp, and print the two as a Markdown table.

    bench/compare.py PATH/TO/llama-bench 8b.gguf --device cuda --prefill 512 4096 --depth 0 8192

Each figure is the median of the repetitions. llama.cpp runs with flash attention and, for prefill, at its best
micro-batch size. Rows of several sequences need llama-batched-bench beside llama-bench.
"""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

GB = 1e9
BATCH_PROMPT = 128  # for each of several sequences
MICRO_BATCHES = {"cpu": [128, 512], "cuda": [512, 1024, 2048, 4096]}


@dataclass(frozen=True)
class Work:
    """A prefill or a decode."""

    prompt: int = 0
    generate: int = 0
    depth: int = 0
    batch: int = 1

    def __str__(self) -> str:
        if self.prompt:
            return f"prefill {self.prompt:,}"
        if self.batch > 1:
            return f"decode {self.generate:,}, {self.batch} sequences"
        return f"decode {self.generate:,}" + (f" at depth {self.depth:,}" if self.depth else "")


def run(program: Path, arguments: Iterable[object], options: dict[str, object]) -> str:
    command = [str(word) for word in (program, *arguments, *(word for pair in options.items() for word in pair))]
    print(shlex.join(command), file=sys.stderr)
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode != 0:
        sys.exit(f"{result.stderr}{program} exited with {result.returncode}")
    return result.stdout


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
        "--batch": work.batch,
    }
    return dict(json.loads(run(args.quern, ["bench", model, "--json"], options)))


@dataclass(frozen=True)
class PeerResult:
    work: Work
    rate: float
    threads: int
    micro_batch: int


def peer_options(args: argparse.Namespace, model: Path) -> dict[str, object]:
    options: dict[str, object] = {"-m": model, "-fa": 1}
    if args.threads:
        options["-t"] = args.threads
    # A GPU build that is told to offload no layers would still send large products to the GPU.
    return options | ({"-ngl": 999, "-dev": "CUDA0"} if args.device == "cuda" else {"-ngl": 0, "-dev": "none"})


def run_peer(args: argparse.Namespace, model: Path) -> Iterator[PeerResult]:
    """One launch for all decodes and one for all prefills, since llama-bench crosses the lists that it is given."""
    launches: list[dict[str, object]] = []
    if args.decode:
        launches.append({"-p": 0, "-n": args.decode, "-d": commas(args.depth)})
    if args.prefill:
        sizes = [min(size, max(args.prefill)) for size in args.micro_batch or MICRO_BATCHES[args.device]]
        launches.append({"-p": commas(args.prefill), "-n": 0, "-b": max(sizes), "-ub": commas(sizes)})
    for options in launches:
        for test in json.loads(run(args.peer, ["-o", "json", "-r", args.repeat], peer_options(args, model) | options)):
            work = Work(test["n_prompt"], test["n_gen"], test["n_depth"])
            yield PeerResult(work, statistics.median(test["samples_ts"]), test["n_threads"], test["n_ubatch"])


def run_batched_peer(args: argparse.Namespace, model: Path, work: Work) -> PeerResult:
    options: dict[str, object] = {
        "-npp": work.depth,
        "-ntg": work.generate,
        "-npl": ",".join([str(work.batch)] * args.repeat),
        "-c": work.batch * (work.depth + work.generate),
    }
    program = args.peer.with_name("llama-batched-bench")
    output = run(program, ["--output-format", "jsonl"], peer_options(args, model) | options)
    tests = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    rate = statistics.median(test["speed_tg"] for test in tests)
    return PeerResult(work, rate, tests[0]["n_threads"], tests[0]["n_ubatch"])


def rows(args: argparse.Namespace, model: Path) -> Iterator[dict[str, str]]:
    works = [Work(generate=args.decode, depth=depth) for depth in args.depth if args.decode]
    works += [Work(prompt=prompt) for prompt in args.prefill]
    batches = [Work(generate=args.decode, depth=BATCH_PROMPT, batch=batch) for batch in args.batch]
    results = [*run_peer(args, model), *(run_batched_peer(args, model, work) for work in batches)]
    for work in works + batches:
        peer = max((result for result in results if result.work == work), key=lambda result: result.rate)
        report = run_quern(args, model, work, peer.threads)
        rate = report["prefill_tokens_per_s" if work.prompt else "decode_tokens_per_s"]
        row = {
            "Model": model.stem,
            "Work": str(work),
            "Quern (tokens/s)": f"{rate:,.1f}",
            "llama.cpp (tokens/s)": f"{peer.rate:,.1f}",
            "Ratio": f"{rate / peer.rate:.2f}",
            "llama.cpp's micro-batch": f"{min(peer.micro_batch, work.prompt):,}" if work.prompt else "",
        }
        if args.device == "cuda":
            allowed = 1.05 * model.stat().st_size + report["kv_cache_bytes"] + GB
            row["Quern's memory (GB)"] = f"{report['device_memory_bytes'] / GB:.2f}"
            row["1.05 x file + KV + 1 GB"] = f"{allowed / GB:.2f}"
        yield row


def print_load_times(args: argparse.Namespace, model: Path) -> None:
    def seconds(program: Path, arguments: list[object], options: dict[str, object]) -> float:
        times = []
        for _ in range(args.repeat):
            start = time.perf_counter()
            run(program, arguments, options)
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    theirs = seconds(args.peer, ["--no-warmup"], peer_options(args, model) | {"-p": 1, "-n": 0, "-r": 1})
    one_token: dict[str, object] = {"--device": args.device, "--prompt": 1, "--generate": 0, "--repeat": 1}
    ours = seconds(args.quern, ["bench", model], one_token)
    print(f"\n{model.stem}, a process that loads it and takes one token: Quern {ours:.2f} s, llama.cpp {theirs:.2f} s")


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
    add(
        "--batch",
        type=int,
        nargs="+",
        default=[],
        help=f"sequences to decode together, after {BATCH_PROMPT} tokens each",
    )
    add("--prefill", type=int, nargs="*", default=[512], help="tokens, for each prefill row (default: 512)")
    add("--micro-batch", type=int, nargs="+", help=f"sizes for llama.cpp to try (default: {MICRO_BATCHES})")
    add("--threads", type=int, default=0, help="for both (default: as many as llama-bench picks)")
    add("--load", action="store_true", help="also time the way from the page cache to a first token")
    add("--repeat", type=int, default=3, help="timed runs of each row (default: %(default)s)")
    args = parser.parse_args()
    for path in (args.peer, args.quern, *args.models):
        if not path.is_file():
            parser.error(f"{path} is not a file")
    if min([args.repeat, *args.prefill, *args.batch]) < 1 or min(args.threads, args.decode, *args.depth) < 0:
        parser.error("a count is too small")
    if args.batch and (min(args.batch) == 1 or not args.decode):
        parser.error("--batch needs several sequences, and tokens to decode")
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
    for model in args.models if args.load else []:
        print_load_times(args, model)


if __name__ == "__main__":
    main()
