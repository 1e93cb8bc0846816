#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <span>
#include <vector>

namespace quern::cpu {

constexpr size_t kCacheLine = 64;

// Uninitialized memory, aligned for any vector, and on huge pages if it is large. Untouched pages cost nothing.
class Buffer {
 public:
  // Makes room for `count` elements. Growing loses the contents.
  template <class Element>
  Element* reserve(size_t count) {
    if (count > size_ / sizeof(Element)) allocate(count, sizeof(Element));
    return data<Element>();
  }

  template <class Element>
  [[nodiscard]] Element* data() const {
    return static_cast<Element*>(memory_.get());
  }

  [[nodiscard]] size_t bytes() const { return size_; }

 private:
  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };

  void allocate(size_t count, size_t element_bytes);

  std::unique_ptr<void, Free> memory_;
  size_t size_ = 0;
};

// The files that are mapped read-only when this is made. Their pages can be dropped, since a read brings them back.
class MappedFiles {
 public:
  MappedFiles();

  // Takes these bytes out of the process's resident memory if they are part of such a file. A read maps the pages
  // around it too, so those go with them.
  void release(std::span<const std::byte> bytes) const;

 private:
  struct Range {
    uintptr_t begin, end;
  };

  std::vector<Range> ranges_;
};

}  // namespace quern::cpu
