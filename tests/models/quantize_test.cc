#include "formats/quantize.h"

#include <array>
#include <cmath>

#include "gguf/file_testing.h"

namespace quern {
namespace {

TEST(ToHalf, RoundsToNearestWithTiesToEven) {
  for (uint16_t bits = 0; bits < 0x7c00; ++bits) {
    const float low = Half{bits}.value();
    const float high = bits == 0x7bff ? 65536 : Half{static_cast<uint16_t>(bits + 1)}.value();
    const float middle = (low + high) / 2;
    ASSERT_EQ(to_half(-low).bits, bits | 0x8000);
    ASSERT_EQ(to_half(std::nextafter(middle, low)).bits, bits);
    ASSERT_EQ(to_half(middle).bits, bits + bits % 2);
    ASSERT_EQ(to_half(std::nextafter(middle, high)).bits, bits + 1);
  }
  EXPECT_EQ(to_half(1e30F).value(), INFINITY);
  EXPECT_TRUE(std::isnan(to_half(NAN).value()));
}

Q8_0 quantized(const std::array<float, 32>& weights) {
  Q8_0 block{};
  quantize(weights, {&block, 1});
  return block;
}

TEST(Quantize, ScalesTheLargestTo127AndRoundsHalvesAway) {
  const Q8_0 block = quantized({-254, 1, -1, std::nextafter(1.0F, 0.0F), 5, 253.5});
  EXPECT_EQ(block.d.value(), 2);
  EXPECT_THAT(std::vector(block.values, block.values + 7), testing::ElementsAre(-127, 1, -1, 0, 3, 127, 0));
}

TEST(Quantize, GivesZerosForVanishingWeights) {
  EXPECT_THAT(quantized({}).values, testing::Each(0));
  EXPECT_THAT(quantized({1e-40F}).values, testing::Each(0));
}

TEST(Quantize, RefusesWhatAScaleCannotHold) {
  for (const float weight : {NAN, -INFINITY, 1e7F}) {
    EXPECT_THAT(error_of([&] { quantized({1, weight, 2}); }), testing::HasSubstr("Q8_0 can't hold"));
  }
}

}  // namespace
}  // namespace quern
