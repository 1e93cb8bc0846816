// What an Apple GPU and its emulator have in common: memory that the host shares, and lists of kernels to run.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

namespace quern::metal {

// The limits of Apple's GPUs, from the M1 on.
constexpr size_t kMaxGroupBytes = 32 << 10;
constexpr size_t kMaxArgumentBytes = 4 << 10;
constexpr int kGroupBytesStep = 16;

struct Buffer {
  std::byte* data = nullptr;
  size_t bytes = 0;
  uint64_t address = 0;    // of `data`, for kernels
  void* handle = nullptr;  // an id<MTLBuffer>
};

// The entry point name_format, in that format's library. Without a format, it is name_any.
struct Kernel {
  std::string_view name, format;

  [[nodiscard]] std::string entry() const {
    return std::string(name).append("_").append(format.empty() ? "any" : format);
  }
};

struct Dispatch {
  Kernel kernel;
  std::vector<std::byte> arguments;
  uint32_t groups;
  uint32_t grid_width, grid_height;
  int threads;  // of a group
  size_t group_bytes;
};

// One command buffer's work. Each dispatch sees the results of those before it.
struct Work {
  std::vector<Dispatch> dispatches;
  std::vector<std::shared_ptr<const Buffer>> buffers;  // all that the arguments point into
};

// Any number of threads may use it at once. It must outlive its memory.
class Gpu {
 public:
  virtual ~Gpu() = default;

  [[nodiscard]] virtual std::string name() const = 0;
  [[nodiscard]] virtual size_t free_memory() const = 0;
  // A queue is an id<MTLCommandQueue>, or null for the GPU's own. This needn't wait.
  virtual void submit(Work work, void* queue) = 0;
  // Throws if any of the queue's work has failed.
  virtual void wait(void* queue) = 0;

  // Uncleared, and aligned to 16. Work that uses it keeps it alive.
  std::shared_ptr<std::byte> allocate(size_t bytes);
  // The allocation that holds all these bytes, or null.
  std::shared_ptr<const Buffer> buffer_with(const std::byte* first, size_t bytes) const;

 private:
  // For a multiple of 16.
  virtual std::shared_ptr<const Buffer> new_buffer(size_t bytes) = 0;

  mutable std::mutex mutex_;
  std::map<const std::byte*, std::shared_ptr<const Buffer>> allocations_;
};

// The text of kernels/library.metal and kernels/format_library.metal, with all that they include.
extern const char* const kLibrarySource;
extern const char* const kFormatLibrarySource;

// These throw if there is none that can run the kernels. Each is defined only in builds that have it.
std::unique_ptr<Gpu> open_apple_gpu();
std::unique_ptr<Gpu> open_emulator();

}  // namespace quern::metal
