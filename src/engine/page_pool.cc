#include "engine/page_pool.h"

#include <fmt/core.h>

#include <numeric>

#include "quern/error.h"

namespace quern {
namespace {

void move_last(std::vector<int32_t>& from, std::vector<int32_t>& to) {
  to.push_back(from.back());
  from.pop_back();
}

}  // namespace

PagePool::PagePool(int pages) : free_(pages) { std::iota(free_.rbegin(), free_.rend(), 0); }

void PagePool::grow(std::vector<int32_t>& held, size_t count) {
  if (count > held.size() + free_.size()) {
    throw Error(fmt::format("the KV cache is full: {} more pages are needed and {} are free", count - held.size(),
                            free_.size()));
  }
  while (held.size() < count) move_last(free_, held);
}

void PagePool::shrink(std::vector<int32_t>& held, size_t count) {
  while (held.size() > count) move_last(held, free_);
}

}  // namespace quern
