#pragma once

#include <cstdint>
#include <vector>

#include "backends/executor.h"

namespace quern {

constexpr int64_t pages_for(int64_t tokens) { return (tokens + kPageTokens - 1) / kPageTokens; }

// Which pages of an executor's KV cache no sequence holds.
class PagePool {
 public:
  explicit PagePool(int pages);

  [[nodiscard]] size_t free_pages() const { return free_.size(); }
  // Adds pages to `held` until it has `count`. Throws, changing nothing, if too few are free.
  void grow(std::vector<int32_t>& held, size_t count);
  void shrink(std::vector<int32_t>& held, size_t count);

 private:
  std::vector<int32_t> free_;  // a stack
};

}  // namespace quern
