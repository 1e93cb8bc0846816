// Turns calls into dispatches. The stand-alone operations and the executor both go through it.
#pragma once

#include <optional>
#include <unordered_set>

#include "backends/metal/gpu.h"
#include "backends/metal/kernels/arguments.h"
#include "quern/tensor.h"

namespace quern::metal {

using msl::divide_up;

struct Grid {
  int64_t groups;
  int threads = msl::kMaxThreads;
  size_t group_bytes = 0;
};

// With a thread, or a simdgroup, for each of so many items.
Grid thread_grid(int64_t items);
Grid simdgroup_grid(int64_t items, size_t bytes_each = 0);

// Memory that grows as needed, and then loses its contents.
class Scratch {
 public:
  template <class T = std::byte>
  T* reserve(Gpu& gpu, int64_t count) {
    const size_t bytes = count * sizeof(T);
    if (!memory_ || bytes > bytes_) memory_ = gpu.allocate(bytes), bytes_ = bytes;
    return reinterpret_cast<T*>(memory_.get());
  }

 private:
  std::shared_ptr<std::byte> memory_;
  size_t bytes_ = 0;
};

class Encoder {
 public:
  explicit Encoder(Gpu& gpu, void* queue = nullptr) : gpu_(gpu), queue_(queue) {}

  [[nodiscard]] Gpu& gpu() const { return gpu_; }

  // These make the memory part of the work, and throw unless it is the GPU's. Empty tensors give null.
  msl::Address address(const void* data, size_t bytes);
  msl::View view(const ConstTensor& tensor);
  msl::View view(const Tensor& tensor) { return view(ConstTensor(tensor)); }
  msl::View view(const std::optional<ConstTensor>& tensor) { return tensor ? view(*tensor) : msl::View{}; }
  msl::BlockView view(const Blocks& blocks);

  // For what one operation's kernels hand to each other. The next call may give the same memory.
  template <class T>
  T* temporary(int64_t count) {
    return temporary_.reserve<T>(gpu_, count);
  }

  // Does nothing for no groups.
  template <class Arguments>
  void dispatch(Kernel kernel, const Arguments& arguments, Grid grid) {
    static_assert(sizeof(Arguments) <= kMaxArgumentBytes);
    add(kernel, std::as_bytes(std::span(&arguments, 1)), grid);
  }

  // Hands over all dispatches so far, as one command buffer.
  void submit();
  void wait() { gpu_.wait(queue_); }
  // Forgets them instead.
  void clear() { work_ = {}, used_.clear(); }

 private:
  msl::Address strided_address(const void* data, const Extents& sizes, const Extents& strides, int64_t unit,
                               int64_t element_bytes);
  void add(Kernel kernel, std::span<const std::byte> arguments, Grid grid);

  Gpu& gpu_;
  void* queue_;
  Work work_;
  std::unordered_set<const Buffer*> used_;
  Scratch temporary_;
};

// A dense tensor of four dimensions.
template <class T>
Tensor dense(T* data, DataType type, const Extents& sizes) {
  return {data, type, Shape(sizes)};
}

}  // namespace quern::metal
