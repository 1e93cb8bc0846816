// The vector types of the instruction set being compiled. Like each -inl.h, this is included once for each set.
#if defined(QUERN_CPU_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef QUERN_CPU_VECTORS_INL_H
#undef QUERN_CPU_VECTORS_INL_H
#else
#define QUERN_CPU_VECTORS_INL_H
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include "backends/cpu/layout.h"
#include "formats/scales.h"

HWY_BEFORE_NAMESPACE();
namespace quern::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <class Lane>
using Tag = hn::ScalableTag<Lane>;
using Floats = hn::Vec<Tag<float>>;
using Ints = hn::Vec<Tag<int32_t>>;
using Words = hn::Vec<Tag<uint32_t>>;

constexpr Tag<float> kFloats;
constexpr Tag<int32_t> kInts;
constexpr Tag<uint32_t> kWords;
constexpr hn::Rebind<uint16_t, Tag<float>> kHalfBits;
constexpr hn::Rebind<hwy::float16_t, Tag<float>> kHalves;

constexpr ptrdiff_t kLanes = hn::MaxLanes(kFloats);
constexpr ptrdiff_t kVectorBytes = kLanes * sizeof(float);
static_assert(kLanes >= 4 && kLanes <= kMaxLanes && !HWY_HAVE_SCALABLE);

constexpr bool kManyRegisters = HWY_REGISTERS >= 32;

HWY_INLINE Words load_words(const std::byte* bytes) {
  return hn::BitCast(kWords, hn::LoadU(Tag<uint8_t>(), reinterpret_cast<const uint8_t*>(bytes)));
}

HWY_INLINE void store_words(Words words, std::byte* bytes) {
  hn::StoreU(hn::BitCast(Tag<uint8_t>(), words), Tag<uint8_t>(), reinterpret_cast<uint8_t*>(bytes));
}

// Makes the compiler work out a vector here and once. GCC would otherwise load weights again for each dot product,
// and put off a group's additions until it has made, and spilled, all of the products.
template <class Vector>
HWY_INLINE Vector in_register(Vector vector) {
#if HWY_ARCH_X86
  asm("" : "+v"(vector.raw));
#endif
  return vector;
}

// kLanes numbers as floats, from each way of storing one.
HWY_INLINE Floats load_floats(const Half* halves) {
  return hn::PromoteTo(kFloats, hn::BitCast(kHalves, hn::LoadU(kHalfBits, &halves->bits)));
}

HWY_INLINE Floats load_floats(const float* floats) { return hn::LoadU(kFloats, floats); }

HWY_INLINE Floats load_floats(const hwy::bfloat16_t* floats) {
  return hn::PromoteTo(kFloats, hn::LoadU(hn::Rebind<hwy::bfloat16_t, Tag<float>>(), floats));
}

// The first `count` lanes, or all of them, and zeros after.
HWY_INLINE Floats load_up_to(const float* source, size_t count) {
  return count >= kLanes ? load_floats(source) : hn::LoadN(kFloats, source, count);
}

HWY_INLINE void store_up_to(Floats values, float* target, size_t count) {
  if (count >= kLanes) {
    hn::StoreU(values, kFloats, target);
  } else {
    hn::StoreN(values, kFloats, target, count);
  }
}

template <size_t kBytes>
HWY_INLINE void prefetch(const void* start) {
  HWY_UNROLL(64)
  for (size_t offset = 0; offset < kBytes; offset += 64) hwy::Prefetch(static_cast<const std::byte*>(start) + offset);
}

}  // namespace quern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
