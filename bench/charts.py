#!/usr/bin/env python3
"""Draw docs/speed.svg and docs/batches.svg from the H100 tables of docs/performance.md. It needs matplotlib."""

import itertools
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
COLOURS = {"Quern": "#1f6fb2", "llama.cpp": "#9aa0a6"}

Table = list[dict[str, str]]


def table_under(heading: str) -> Table:
    lines = (DOCS / "performance.md").read_text().splitlines()
    from_table = itertools.dropwhile(lambda line: not line.startswith("|"), lines[lines.index(heading) :])
    names, _, *rows = (
        [cell.strip() for cell in line.strip("|").split("|")] for line in itertools.takewhile(bool, from_table)
    )
    return [dict(zip(names, row, strict=True)) for row in rows]


def number(cell: str) -> float:
    return float(cell.replace(",", ""))


def speed_labels(table: Table) -> list[str]:
    return [f"{row['Ratio']}x   {row['Quern']} against {row['llama.cpp']}" for row in table]


def draw() -> None:
    import matplotlib.pyplot as plt

    # Text stays text, and the same tables give the same files.
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "quern", "font.size": 9})
    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "figure.autolayout": True})

    table = table_under("## H100")
    figure, axes = plt.subplots(figsize=(8, 0.25 * len(table) + 0.9))
    ratios = [number(row["Ratio"]) for row in table]
    bars = axes.barh([f"{row['Model']}, {row['Work']}" for row in table], ratios, color=COLOURS["Quern"])
    axes.bar_label(bars, speed_labels(table), padding=4)
    axes.axvline(1, color=COLOURS["llama.cpp"])
    axes.set(xlim=(0, 1.5 * max(ratios)), ylim=(len(table) - 0.4, -0.6))
    axes.set_xlabel("Times llama.cpp's speed on an H100, and both in tokens a second")
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})

    batches = [row | {"Sequences": row["Work"].split()[0]} for row in table if row["Work"].endswith(" sequences")]
    table = sorted(batches + table_under("### Several sequences"), key=lambda row: number(row["Sequences"]))
    figure, axes = plt.subplots(figsize=(6, 3.2))
    for engine, colour in COLOURS.items():
        points = [(number(row["Sequences"]), number(row[engine])) for row in table if row[engine]]
        axes.plot(*zip(*points, strict=True), marker=".", color=colour, label=engine)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="Sequences", ylabel="Tokens a second", ylim=(0, None))
    axes.legend(frameon=False)
    figure.savefig(DOCS / "batches.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw()
