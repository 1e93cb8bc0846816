// Which bytes a strided view covers, and whether views share any.
#pragma once

#include <cstdint>
#include <optional>

#include "quern/tensor.h"

namespace quern {

class Footprint {
 public:
  Footprint() = default;  // of nothing
  // Strides count `unit` bytes. Gives nothing if the view spans more than 2^56 bytes.
  static std::optional<Footprint> of(const void* data, int64_t element_bytes, const Extents& sizes,
                                     const Extents& strides, int64_t unit);

  // Both are exact for views cut from dense arrays, interleaved ones too. The general problem is a knapsack, so after a
  // short search they give up and say no.
  [[nodiscard]] bool overlaps(const Footprint& other) const;
  [[nodiscard]] bool overlaps_itself() const;

 private:
  uintptr_t first_ = 0, end_ = 0;
  int64_t element_bytes_ = 0;
  Extents steps_{};         // in bytes, and not negative
  Extents last_indexes_{};  // along each dimension
};

}  // namespace quern
