#!/usr/bin/env python3
"""Print src/formats/codebooks.h, by having the gguf package decode a block for each index of each codebook."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


class Codebook(NamedTuple):
    name: str
    format: GGMLQuantizationType
    index_bits: int
    entry_weights: int
    high_byte: int  # where a block keeps the first index's bits above the eighth
    to_whole: Callable[[NDArray[np.float32]], NDArray[np.float32]]  # undoes the smallest group scale


CODEBOOKS = [
    Codebook("Iq1", GGMLQuantizationType.IQ1_S, 11, 8, 34, lambda weights: weights - 0.125),
    Codebook("Iq2Xxs", GGMLQuantizationType.IQ2_XXS, 8, 8, 3, lambda weights: weights * 8),
    Codebook("Iq2Xs", GGMLQuantizationType.IQ2_XS, 9, 8, 3, lambda weights: weights * 8),
    Codebook("Iq2S", GGMLQuantizationType.IQ2_S, 10, 8, 66, lambda weights: weights * 8),
    Codebook("Iq3Xxs", GGMLQuantizationType.IQ3_XXS, 8, 4, 3, lambda weights: weights * 4),
    Codebook("Iq3S", GGMLQuantizationType.IQ3_S, 9, 4, 66, lambda weights: weights),
]

HEADER = """// Written by scripts/derive_codebooks.py. The ggml authors chose these codebooks, as part of the formats'
// definitions (MIT licence). Nibble i of an entry is the place of weight i's value among the codebook's values.
#pragma once

#include "formats/portable.h"

// clang-format off
namespace quern {
"""


def probe_blocks(codebook: Codebook) -> Bytes:
    """Block i has the scale 1 and starts with entry i."""
    indexes = np.arange(1 << codebook.index_bits)
    blocks = np.zeros((len(indexes), GGML_QUANT_SIZES[codebook.format][1]), np.uint8)
    blocks[:, :2] = np.array([1], "<f2").view(np.uint8)
    blocks[:, 2] = indexes & 0xFF
    blocks[:, codebook.high_byte] = indexes >> 8
    return blocks


def declaration(codebook: Codebook) -> str:
    decoded = quants.dequantize(probe_blocks(codebook), codebook.format)[:, : codebook.entry_weights]
    values, places = np.unique(codebook.to_whole(decoded).astype(int), return_inverse=True)
    entries = (places.reshape(decoded.shape) << 4 * np.arange(codebook.entry_weights)).sum(axis=1)
    words = [f"0x{entry:0{codebook.entry_weights}x}," for entry in entries]
    per_line = 112 // len(words[0])
    lines = "\n".join("    " + "".join(words[i : i + per_line]) for i in range(0, len(words), per_line))
    entry, table = f"uint{4 * codebook.entry_weights}_t", f"{codebook.format.name.lower()}_entries"
    padded = np.resize(values, 1 << (len(values) - 1).bit_length())
    return f"""QUERN_TABLE({entry}, {table},
{lines.rstrip(",")})

struct {codebook.name}Codebook {{
  using Entry = {entry};
  static QUERN_CONSTANT int kEntryWeights = {codebook.entry_weights};
  static QUERN_CONSTANT int kIndexBits = {codebook.index_bits};

  QUERN_PORTABLE static constexpr int value(int place) {{
    constexpr int kValues[] = {{{", ".join(map(str, padded))}}};
    return kValues[place];
  }}
  QUERN_PORTABLE static auto entries() {{ return {table}(); }}
}};
"""


if __name__ == "__main__":
    print(HEADER, *map(declaration, CODEBOOKS), "}  // namespace quern", sep="\n")
