// What kernels may assume of any format. tests/oracle checks the bit layouts against the gguf package.
#include "formats/formats.h"

#include <gmock/gmock.h>
#include <hwy/base.h>

#include <bit>
#include <cmath>
#include <numeric>
#include <set>

#include "quern/error.h"
#include "selftest/random_weights.h"

namespace quern::test {
namespace {

TEST(Half, HasTheValueOfEveryBitPattern) {
  for (uint32_t bits = 0; bits <= UINT16_MAX; ++bits) {
    const Half half{static_cast<uint16_t>(bits)};
    if ((bits & 0x7fff) >= 0x7c00) {
      ASSERT_EQ(std::fpclassify(half.value()), (bits & 0x3ff) == 0 ? FP_INFINITE : FP_NAN) << bits;
    } else {
      const float expected = hwy::F32FromF16(hwy::BitCastScalar<hwy::float16_t>(half.bits));
      ASSERT_EQ(std::bit_cast<uint32_t>(half.value()), std::bit_cast<uint32_t>(expected)) << bits;
      ASSERT_EQ(half.negated().value(), -expected) << bits;
    }
  }
}

TEST(Formats, AreFoundByTheirGgufTypeAndName) {
  for (const FormatInfo& info : all_formats()) {
    EXPECT_EQ(find_format(static_cast<uint32_t>(info.format)).has_value(), info.is_in_gguf);
    EXPECT_EQ(format_named(info.name), info.format);
  }
  EXPECT_FALSE(find_format(999));
  EXPECT_EQ(format_named("q4_k"), Q4_K::kFormat);
  EXPECT_THAT([] { format_named("q9"); }, testing::ThrowsMessage<Error>(testing::HasSubstr("'q9'")));
  EXPECT_THAT([] { format_info(Format{999}); }, testing::ThrowsMessage<Error>(testing::HasSubstr("999")));
}

TEST(Formats, SizesPast32BitsDoNotWrap) {
  EXPECT_EQ(format_info(Q8_0::kFormat).bytes(int64_t{1} << 37), size_t{34} << 32);
}

class EachFormat : public testing::TestWithParam<FormatInfo> {
 protected:
  static constexpr int kWeights = 1 << 16;

  RandomWeights random_{9};
  Matrix matrix_ = random_.matrix(GetParam().format, 1, kWeights, 0.02F);
};

void expect_all_numbers_of(int bits, const std::set<int>& numbers) {
  EXPECT_EQ(numbers.size(), 1U << bits);
  EXPECT_EQ(*numbers.begin(), 0);
  EXPECT_EQ(*numbers.rbegin(), (1 << bits) - 1);
}

template <class Block>
void expect_declared_widths(std::span<const Block> blocks) {
  std::set<int> codes;
  std::set<int> scales;
  std::set<int> offsets;
  for (const Block& block : blocks) {
    for (int i = 0; i < Block::kBlockWeights; ++i) {
      codes.insert(code_of(block, i));
      scales.insert(group_scale_field(block, i / Block::kGroupWeights));
      offsets.insert(block.group_offset(i / Block::kGroupWeights));
    }
  }
  EXPECT_EQ(*codes.begin(), 0);
  EXPECT_EQ(std::bit_width(static_cast<unsigned>(*codes.rbegin())), Block::kCodeBits);
  if (Block::kClass == CodeClass::kTernary) {
    EXPECT_EQ(*codes.rbegin(), 2);
  }
  if (Block::kGroupScaleBits == 0) return;
  expect_all_numbers_of(Block::kGroupScaleBits, scales);
  if (Block::kHasOffset) expect_all_numbers_of(Block::kGroupScaleBits, offsets);
}

TEST_P(EachFormat, HasTheWidthsThatItDeclares) {
  visit_format(matrix_.format, [&]<class Block>(std::type_identity<Block>) {
    EXPECT_EQ(matrix_.bytes(), kWeights / Block::kBlockWeights * sizeof(Block));
    if constexpr (Block::kClass != CodeClass::kFloat) {
      expect_declared_widths<Block>({reinterpret_cast<const Block*>(matrix_.data), kWeights / Block::kBlockWeights});
    }
  });
}

// The conformance suite's tolerances rest on this.
TEST_P(EachFormat, HasRandomWeightsOfTheRightSize) {
  std::vector<float> weights(kWeights);
  dequantize(matrix_.format, matrix_.data, weights);
  EXPECT_NEAR(std::accumulate(weights.begin(), weights.end(), 0.0) / kWeights, 0, 0.0005);
  EXPECT_NEAR(std::sqrt(std::inner_product(weights.begin(), weights.end(), weights.begin(), 0.0) / kWeights), 0.02,
              0.002);
}

TEST_P(EachFormat, DequantizesOnlyWhatItIsAskedFor) {
  const Matrix ones = random_.constant_matrix(matrix_.format, 2, 256, 1);
  std::vector<float> weights(257, -1);
  dequantize(ones.format, ones.data, std::span(weights).first(256));
  EXPECT_EQ(weights.back(), -1);
  weights.pop_back();
  EXPECT_THAT(weights, testing::Each(testing::FloatNear(1, 0x1p-11F)));
}

INSTANTIATE_TEST_SUITE_P(, EachFormat, testing::ValuesIn(all_formats().begin(), all_formats().end()),
                         [](const auto& test) { return std::string(test.param.name); });

}  // namespace
}  // namespace quern::test
