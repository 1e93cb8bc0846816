#include "backends/cpu/targets.h"

#include <fmt/format.h>
#include <hwy/targets.h>

#include <cstdlib>

#include "quern/error.h"

namespace quern::cpu {

std::string_view name_of(Target target) {
  constexpr std::array<std::string_view, 5> kNames{"avx512-vnni", "avx512", "avx2", "neon-dot", "portable"};
  return kNames.at(static_cast<size_t>(target));
}

std::vector<Target> supported_targets() {
  std::vector<Target> targets;
  // Lower bits are faster sets.
  for (int64_t bits = HWY_SUPPORTED_TARGETS & HWY_TARGETS; bits != 0; bits &= bits - 1) {
    const int64_t bit = bits & -bits;
    const Target target = bit == HWY_AVX3_DL     ? Target::kAvx512Vnni
                          : bit == HWY_AVX3      ? Target::kAvx512
                          : bit == HWY_AVX2      ? Target::kAvx2
                          : bit == HWY_NEON_BF16 ? Target::kNeonDot
                                                 : Target::kPortable;
    if (target != Target::kPortable || bit == HWY_STATIC_TARGET) targets.push_back(target);
  }
  return targets;
}

Target target_named(std::string_view name) {
  std::vector<std::string_view> names;
  for (const Target target : supported_targets()) {
    if (names.emplace_back(name_of(target)) == name) return target;
  }
  throw Error(fmt::format("the CPU target '{}' is not one that this processor runs: {}", name, fmt::join(names, ", ")));
}

Target chosen_target() {
  static const Target target = [] {
    const char* name = std::getenv("QUERN_CPU_TARGET");
    return name != nullptr && *name != '\0' ? target_named(name) : supported_targets().front();
  }();
  return target;
}

}  // namespace quern::cpu
