// The sizes of roundings, from which all tolerances follow.
#pragma once

namespace quern::test {

// The largest relative error of one rounding to F32.
constexpr double kUnitError = 0x1p-24;
// Arithmetic may flush results below this to zero.
constexpr double kLeastFloat = 0x1p-126;
// The root mean square of the relative error of rounding to F16, at its worst.
constexpr double kHalfNoise = 0x1p-11 / 1.732;
// Rounding to 8 bits is uniform over a step of peak / 127, and a block of normal numbers peaks near 3 deviations.
constexpr double kByteNoise = 3 / 127. / 3.464;

}  // namespace quern::test
