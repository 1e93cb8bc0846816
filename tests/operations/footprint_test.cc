#include "operations/footprint.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

namespace quern {
namespace {

struct Layout {
  int64_t offset, unit;
  Extents sizes, strides;

  [[nodiscard]] Footprint footprint(const std::vector<char>& memory) const {
    return Footprint::of(memory.data() + offset, unit, sizes, strides, unit).value_or(Footprint());
  }

  // With a byte as often as it is covered.
  [[nodiscard]] std::vector<int64_t> sorted_bytes() const {
    std::vector<int64_t> bytes;
    for (int64_t number = 0; number < Shape(sizes).elements(); ++number) {
      int64_t start = offset;
      int64_t rest = number;
      for (int i = 0; i < kMaxRank; rest /= sizes[i++]) start += rest % sizes[i] * strides[i] * unit;
      for (int64_t byte = 0; byte < unit; ++byte) bytes.push_back(start + byte);
    }
    std::ranges::sort(bytes);
    return bytes;
  }
};

class FootprintTest : public testing::Test {
 protected:
  int64_t between(int64_t least, int64_t most) { return std::uniform_int_distribution(least, most)(random_); }

  Layout any_layout() {
    Layout layout{.unit = int64_t{2} << between(0, 2)};
    layout.offset = std::ssize(memory_) / 2 + layout.unit * between(-20, 20);
    for (int i = 0; i < kMaxRank; ++i) {
      layout.sizes[i] = between(1, 3);
      layout.strides[i] = between(-25, 25);
    }
    return layout;
  }

  // A slice with steps, of either sign, of a dense array.
  Layout slice_of(const Extents& whole) {
    Layout layout{0, 2, {}, Shape(whole).dense_strides()};
    for (int i = 0; i < kMaxRank; ++i) {
      const int64_t step = between(1, 2);
      const int64_t first = between(0, whole[i] / 2);
      layout.sizes[i] = between(1, (whole[i] - 1 - first) / step + 1);
      const bool is_reversed = between(0, 3) == 0;
      layout.offset += (first + (is_reversed ? (layout.sizes[i] - 1) * step : 0)) * layout.strides[i] * layout.unit;
      layout.strides[i] *= is_reversed ? -step : step;
    }
    return layout;
  }

  // Gives how many of 3,000 pairs overlap.
  template <class Draw>
  int expect_exact(const Draw& draw) {
    int overlapping = 0;
    for (int trial = 0; trial < 3000; ++trial) {
      const Layout a = draw();
      const Layout b = draw();
      const std::vector<int64_t> own = a.sorted_bytes();
      const bool shares =
          std::ranges::any_of(b.sorted_bytes(), [&](int64_t at) { return std::ranges::binary_search(own, at); });
      EXPECT_EQ(a.footprint(memory_).overlaps(b.footprint(memory_)), shares) << "trial " << trial;
      EXPECT_EQ(a.footprint(memory_).overlaps_itself(), std::ranges::adjacent_find(own) != own.end())
          << "trial " << trial;
      overlapping += static_cast<int>(shares);
    }
    return overlapping;
  }

  std::mt19937 random_{0};
  std::vector<char> memory_ = std::vector<char>(1 << 14);
};

TEST_F(FootprintTest, AgreesWithCountingBytesOnSlices) {
  EXPECT_NEAR(expect_exact([&] { return slice_of({4, 5, 6, 9}); }), 1500, 1400);
}

TEST_F(FootprintTest, AgreesWithCountingBytesOnSmallViewsWithAnyStrides) {
  EXPECT_NEAR(expect_exact([&] { return any_layout(); }), 1500, 1400);
}

TEST_F(FootprintTest, TellsTheHalvesOfHugeRowsApart) {
  const auto columns = [&](int64_t first) {
    return Layout{4 * first, 4, {1, 1000, 1 << 20, 1024}, {0, int64_t{1} << 31, 2048, 1}}.footprint(memory_);
  };
  EXPECT_FALSE(columns(0).overlaps(columns(1024)));
  EXPECT_TRUE(columns(1).overlaps(columns(1024)));
  EXPECT_FALSE(columns(0).overlaps_itself());
}

TEST_F(FootprintTest, AnEmptyViewOverlapsNothing) {
  const Footprint empty = Layout{8, 4, {1, 1, 5, 0}, {0, 0, 0, 1}}.footprint(memory_);
  EXPECT_FALSE(empty.overlaps(Layout{0, 4, {1, 1, 1, 9}, {0, 0, 0, 1}}.footprint(memory_)));
  EXPECT_FALSE(empty.overlaps_itself());
}

}  // namespace
}  // namespace quern
