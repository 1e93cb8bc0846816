#pragma once

#include <cstddef>

namespace quern::metal {

// Memory that ends where an unmapped range begins, so that any access past its end faults. Another such range comes
// before its first page.
class GuardedMemory {
 public:
  explicit GuardedMemory(size_t bytes);
  ~GuardedMemory();
  GuardedMemory(const GuardedMemory&) = delete;
  GuardedMemory& operator=(const GuardedMemory&) = delete;

  [[nodiscard]] std::byte* end() const { return first_page_ + page_bytes_; }
  // Fills all its pages with bytes that are NaN in every float type.
  void poison() const;

 private:
  size_t page_bytes_;
  std::byte* first_page_;
};

}  // namespace quern::metal
