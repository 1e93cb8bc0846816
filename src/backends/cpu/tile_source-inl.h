// A chunk of a tile on its way from the file to its packed form.
#if defined(QUERN_CPU_TILE_SOURCE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef QUERN_CPU_TILE_SOURCE_INL_H
#undef QUERN_CPU_TILE_SOURCE_INL_H
#else
#define QUERN_CPU_TILE_SOURCE_INL_H
#endif

#include <array>
#include <cstring>

#include "backends/cpu/block_readers.h"
#include "backends/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace quern::cpu::HWY_NAMESPACE {

using TileSource = std::array<RowChunk, kLanes>;

// Makes a vector of each of `count` words, which start at `first` in the first row. It goes on to a multiple of 4.
inline HWY_NOINLINE void transpose(const void* first, int count, Words* HWY_RESTRICT vectors) {
  constexpr hn::Full128<uint8_t> kBytes;
  constexpr hn::Full128<uint32_t> kFour;
  constexpr hn::Full128<uint64_t> kTwo;
  for (ptrdiff_t word = 0; word < count; word += 4) {
    for (ptrdiff_t lane = 0; lane < kLanes; lane += 4) {
      const auto* source = static_cast<const uint8_t*>(first) + lane * sizeof(RowChunk) + word * sizeof(uint32_t);
      hn::Vec128<uint64_t> low[2], high[2];
      for (ptrdiff_t i = 0; i < 2; ++i) {
        const auto even = hn::BitCast(kFour, hn::LoadU(kBytes, source + 2 * i * sizeof(RowChunk)));
        const auto odd = hn::BitCast(kFour, hn::LoadU(kBytes, source + (2 * i + 1) * sizeof(RowChunk)));
        low[i] = hn::BitCast(kTwo, hn::InterleaveLower(kFour, even, odd));
        high[i] = hn::BitCast(kTwo, hn::InterleaveUpper(kFour, even, odd));
      }
      const hn::Vec128<uint64_t> columns[]{
          hn::InterleaveLower(kTwo, low[0], low[1]), hn::InterleaveUpper(kTwo, low[0], low[1]),
          hn::InterleaveLower(kTwo, high[0], high[1]), hn::InterleaveUpper(kTwo, high[0], high[1])};
      for (ptrdiff_t i = 0; i < 4; ++i) {
        auto* target = reinterpret_cast<uint8_t*>(vectors + word + i) + lane * sizeof(uint32_t);
        hn::StoreU(hn::BitCast(kBytes, columns[i]), kBytes, target);
      }
    }
  }
}

// Some things are kept in lanes of fewer bits than a word.
template <class Bits>
HWY_INLINE void store_narrow(Words words, std::byte* bytes) {
  constexpr hn::Rebind<Bits, Tag<uint32_t>> kNarrow;
  if constexpr (sizeof(Bits) == sizeof(uint32_t)) {
    store_words(words, bytes);
  } else {
    hn::StoreU(hn::TruncateTo(kNarrow, words), kNarrow, reinterpret_cast<Bits*>(bytes));
  }
}

template <class Bits>
HWY_INLINE Words load_narrow(const std::byte* bytes) {
  if constexpr (sizeof(Bits) == sizeof(uint32_t)) {
    return load_words(bytes);
  } else {
    return hn::PromoteTo(kWords, hn::LoadU(hn::Rebind<Bits, Tag<uint32_t>>(), reinterpret_cast<const Bits*>(bytes)));
  }
}

}  // namespace quern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
