#!/usr/bin/env python3
"""Summarize where a token's time goes in the CUDA decode kernel.

    QUERN_CUDA_TIMELINE=t.csv quern bench 8b.gguf --prompt 0 --generate 64 && bench/timeline.py t.csv

A stage's time runs from the moment that its predecessor's last block finished. Figures are microseconds, averaged
over the stages of a kind. `input` and `summed` are when the median block reached those points.
"""

import argparse
import csv
import statistics
from collections import defaultdict
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("timeline", type=Path)
    stages: dict[str, list[dict[str, str]]] = defaultdict(list)
    with parser.parse_args().timeline.open() as file:
        for row in csv.DictReader(file):
            stages[row["stage"]].append(row)

    launch = previous = min(int(row["input_arrived"]) for row in stages["0"] if row["input_arrived"] != "0")
    kinds: dict[str, list[list[float]]] = defaultdict(list)
    for rows in stages.values():
        busy = [row for row in rows if int(row["input_arrived"]) >= launch]
        end = max(int(row["finished"]) for row in rows)
        moments = [statistics.median(int(row[name]) for row in busy) for name in ("input_arrived", "summed")]
        moments += [max(int(row["summed"]) for row in busy), end]
        kinds[rows[0]["kind"]].append([(moment - previous) / 1000 for moment in moments])
        previous = end

    print(f"{'stage':10}{'count':>6}{'input':>8}{'summed':>8}{'slowest':>8}{'end':>8}{'total':>8}")
    for kind, times in kinds.items():
        means = [statistics.mean(column) for column in zip(*times, strict=True)]
        print(f"{kind:10}{len(times):6}" + "".join(f"{mean:8.2f}" for mean in means) + f"{means[-1] * len(times):8.0f}")
    print(f"{'kernel':48}{(previous - launch) / 1000:8.0f}")


if __name__ == "__main__":
    main()
