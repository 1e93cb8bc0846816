#pragma once

#include <cstdint>

namespace quern::cpu {

// Unrolled in full, a format's accessors have constant indexes, and the compiler vectorizes them. It does that best
// for the baseline instruction set, so this stands outside the code that is compiled for each.
template <class Block>
[[gnu::noinline, gnu::flatten]] void read_codes(const Block* __restrict block, uint8_t* __restrict codes) {
#pragma GCC unroll 256
  for (int i = 0; i < Block::kBlockWeights; ++i) codes[i] = block->code(i);
}

}  // namespace quern::cpu
