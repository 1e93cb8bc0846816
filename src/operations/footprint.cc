#include "operations/footprint.h"

#include <algorithm>

namespace quern {
namespace {

constexpr int64_t kMaxSpan = int64_t{1} << 56;
constexpr int kMaxTries = 200;

// The sums of terms, each of which is from 0 to `most` times its step.
class Sums {
 public:
  void add(int64_t step, int64_t most) {
    if (step == 0 || most == 0) return;
    reach_ += step * most;
    Term* end = terms_.data() + count_;
    Term* place = std::find_if(terms_.data(), end, [&](const Term& term) { return term.step <= step; });
    if (place != end && place->step == step) {
      place->most += most;
      return;
    }
    std::move_backward(place, end, end + 1);
    *place = {step, most};
    ++count_;
  }

  [[nodiscard]] bool surely_include(int64_t target) { return target >= 0 && search(0, target, reach_); }

 private:
  struct Term {
    int64_t step, most;
  };

  // `reach` is the highest sum of the terms from `first` on. Where steps nest, each term has at most three candidates.
  bool search(int first, int64_t target, int64_t reach) {
    if (target == 0) return true;
    if (target > reach) return false;
    const auto [step, most] = terms_[first];
    const int64_t rest = reach - step * most;
    for (int64_t times = std::min(most, target / step); times >= 0 && target - times * step <= rest; --times) {
      if (++tries_ > kMaxTries) return false;
      if (search(first + 1, target - times * step, rest)) return true;
    }
    return false;
  }

  std::array<Term, 2 * kMaxRank + 1> terms_;  // by falling step
  int count_ = 0;
  int tries_ = 0;
  int64_t reach_ = 0;
};

}  // namespace

std::optional<Footprint> Footprint::of(const void* data, int64_t element_bytes, const Extents& sizes,
                                       const Extents& strides, int64_t unit) {
  Footprint footprint;
  if (std::ranges::count(sizes, 0) > 0) return footprint;
  footprint.first_ = reinterpret_cast<uintptr_t>(data);
  footprint.element_bytes_ = element_bytes;
  int64_t span = element_bytes;
  for (int i = 0; i < kMaxRank; ++i) {
    if (sizes[i] == 1) continue;
    int64_t step = 0;
    int64_t length = 0;
    if (__builtin_mul_overflow(strides[i], strides[i] < 0 ? -unit : unit, &step) ||
        __builtin_mul_overflow(step, sizes[i] - 1, &length) || length > kMaxSpan - span) {
      return std::nullopt;
    }
    span += length;
    if (strides[i] < 0) footprint.first_ -= length;
    footprint.steps_[i] = step;
    footprint.last_indexes_[i] = sizes[i] - 1;
  }
  footprint.end_ = footprint.first_ + span;
  return footprint;
}

bool Footprint::overlaps(const Footprint& other) const {
  if (end_ <= other.first_ || other.end_ <= first_) return false;
  // A shared byte is some steps up from the first byte of this view, and some steps down from the last of the other.
  Sums sums;
  sums.add(1, element_bytes_ - 1 + other.element_bytes_ - 1);
  for (int i = 0; i < kMaxRank; ++i) {
    sums.add(steps_[i], last_indexes_[i]);
    sums.add(other.steps_[i], other.last_indexes_[i]);
  }
  return sums.surely_include(static_cast<int64_t>(other.end_ - 1 - first_));
}

bool Footprint::overlaps_itself() const {
  // Two elements coincide if at least one step along a dimension is undone by steps, either way, along later ones.
  int64_t later_span = 0;
  for (int i = kMaxRank - 1; i >= 0; --i) {
    if (last_indexes_[i] > 0 && steps_[i] <= later_span) {
      Sums sums;
      sums.add(steps_[i], last_indexes_[i] - 1);
      for (int later = i + 1; later < kMaxRank; ++later) sums.add(steps_[later], 2 * last_indexes_[later]);
      if (steps_[i] == 0 || sums.surely_include(later_span - steps_[i])) return true;
    }
    later_span += steps_[i] * last_indexes_[i];
  }
  return false;
}

}  // namespace quern
