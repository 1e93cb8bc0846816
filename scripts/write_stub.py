#!/usr/bin/env python3
"""Write the type stub of the compiled module quern._quern, from its own signatures. `make stub` runs this."""

import argparse
import subprocess
import sys
from pathlib import Path

from nanobind.stubgen import StubGen

from quern import _quern

ROOT = Path(__file__).resolve().parents[1]
IMPORTS = "from quern._types import AnyArray, Array, Device, DType, Floats, Object, Objects"


def through_ruff(text: str, *command: str) -> str:
    arguments = [sys.executable, "-m", "ruff", *command, "--quiet", "--stdin-filename", "python/quern/_quern.pyi"]
    return subprocess.run(arguments, input=text, stdout=subprocess.PIPE, text=True, check=True, cwd=ROOT).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    generator = StubGen(_quern)
    generator.put(_quern)
    text = f"{IMPORTS}\n{generator.get()}\n__version__: str\n"
    text = through_ruff(through_ruff(text, "check", "--select", "I", "--fix"), "format")
    parser.parse_args().output.write_text("# Written by `make stub`.\n" + text)


if __name__ == "__main__":
    main()
