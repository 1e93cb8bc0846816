#include "selftest/operations/random.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <vector>

#include "backends/draw.h"

namespace quern::test {

uint64_t Random::bits() { return scramble(state_++); }

// The sum of four uniform numbers.
float Random::normal() {
  const auto parts = std::bit_cast<std::array<int16_t, 4>>(bits());
  return (static_cast<float>(parts[0] + parts[1] + parts[2] + parts[3]) + 1.5F) * (std::sqrt(3.F) / 0x1p16F);
}

int64_t Random::size(int64_t most) {
  if (most <= 1) return 1;
  const int64_t power = int64_t{1} << between(0, std::bit_width(static_cast<uint64_t>(most)) - 1);
  const int64_t any = between(power, 2 * power);
  return std::clamp<int64_t>(pick({power, power, power + 1, power - 1, power * 3 / 2, any / 8 * 8, any}), 1, most);
}

Shape Random::shape(int64_t columns, int64_t elements, int least_rank) {
  std::vector<int64_t> sizes(between(least_rank, kMaxRank) - 1);
  int64_t room = elements / std::max<int64_t>(columns, 1);
  for (int64_t& count : sizes) room /= count = size(room);
  if (!sizes.empty() && one_in(40)) sizes.back() = 0;
  shuffle(sizes);
  sizes.push_back(columns);
  return Shape(sizes);
}

Shape Random::narrower(const Shape& shape) {
  if (shape.rank == 0 || one_in(2)) return shape;
  if (one_in(3)) return {shape[shape.rank - 1]};
  std::vector<int64_t> sizes;
  for (auto i = static_cast<int>(one_in(2) ? 0 : between(0, shape.rank)); i < shape.rank; ++i) {
    sizes.push_back(one_in(3) ? 1 : shape[i]);
  }
  return Shape(sizes);
}

}  // namespace quern::test
