#include "backends/cpu/convert.h"

#include "backends/cpu/targets.h"

#define HWY_TARGET_INCLUDE "backends/cpu/convert.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace quern::cpu::HWY_NAMESPACE {
namespace {

using NarrowBits = hn::Vec<decltype(kHalfBits)>;
constexpr hn::Rebind<hwy::bfloat16_t, Tag<float>> kBrainFloats;

HWY_INLINE Floats widened(NarrowBits bits, DataType type) {
  if (type == DataType::kBF16) return hn::PromoteTo(kFloats, hn::BitCast(kBrainFloats, bits));
  const Floats values = hn::PromoteTo(kFloats, hn::BitCast(kHalves, bits));
  if constexpr (HWY_TARGET <= HWY_AVX2) return values;
  // Where Highway emulates the conversion, it takes infinities and NaN for numbers from 2^16 on.
  return hn::IfThenElse(hn::Ge(hn::Abs(values), hn::Set(kFloats, 0x1p16F)), hn::Or(values, hn::Inf(kFloats)), values);
}

HWY_INLINE NarrowBits narrowed(Floats values, DataType type) {
  return type == DataType::kBF16 ? hn::BitCast(kHalfBits, hn::DemoteTo(kBrainFloats, values))
                                 : hn::BitCast(kHalfBits, hn::DemoteTo(kHalves, values));
}

template <class Element>
void copy_strided(const Element* from, int64_t from_stride, Element* to, int64_t to_stride, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i * to_stride] = from[i * from_stride];
}

}  // namespace

void read_run(const ConstTensor& tensor, int64_t offset, int64_t stride, std::span<float> values) {
  const int64_t count = std::ssize(values);
  const DataType type = tensor.type;
  if (type == DataType::kF32) {
    const float* source = static_cast<const float*>(tensor.data) + offset;
    if (stride == 1) return void(std::copy_n(source, count, values.data()));
    return copy_strided(source, stride, values.data(), 1, count);
  }
  const uint16_t* source = static_cast<const uint16_t*>(tensor.data) + offset;
  int64_t i = 0;
  for (; stride == 1 && i + kLanes <= count; i += kLanes) {
    hn::StoreU(widened(hn::LoadU(kHalfBits, source + i), type), kFloats, &values[i]);
  }
  for (; i < count; i += kLanes) {
    std::array<uint16_t, kLanes> bits{};
    copy_strided(source + i * stride, stride, bits.data(), 1, std::min<int64_t>(count - i, kLanes));
    store_up_to(widened(hn::LoadU(kHalfBits, bits.data()), type), &values[i], count - i);
  }
}

void write_run(std::span<const float> values, const Tensor& tensor, int64_t offset, int64_t stride) {
  const int64_t count = std::ssize(values);
  const DataType type = tensor.type;
  if (type == DataType::kF32) {
    float* target = static_cast<float*>(tensor.data) + offset;
    if (stride == 1) return void(std::copy_n(values.data(), count, target));
    return copy_strided(values.data(), 1, target, stride, count);
  }
  uint16_t* target = static_cast<uint16_t*>(tensor.data) + offset;
  int64_t i = 0;
  for (; stride == 1 && i + kLanes <= count; i += kLanes) {
    hn::StoreU(narrowed(load_floats(&values[i]), type), kHalfBits, target + i);
  }
  for (; i < count; i += kLanes) {
    std::array<uint16_t, kLanes> bits{};
    hn::StoreU(narrowed(load_up_to(&values[i], count - i), type), kHalfBits, bits.data());
    copy_strided(bits.data(), 1, target + i * stride, stride, std::min<int64_t>(count - i, kLanes));
  }
}

}  // namespace quern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace quern::cpu {

void read_floats(const ConstTensor& tensor, int64_t offset, int64_t stride, std::span<float> values) {
  static const auto read = &QUERN_FOR_TARGET(chosen_target(), read_run);
  read(tensor, offset, stride, values);
}

void write_floats(std::span<const float> values, const Tensor& tensor, int64_t offset, int64_t stride) {
  static const auto write = &QUERN_FOR_TARGET(chosen_target(), write_run);
  write(values, tensor, offset, stride);
}

}  // namespace quern::cpu
#endif
