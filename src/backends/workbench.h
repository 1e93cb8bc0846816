// What the conformance suite and the benchmark need of a device: memory, a stream, a clock and its limits.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "quern/device.h"

namespace quern {

class Workbench {
 public:
  using Memory = std::shared_ptr<std::byte>;

  virtual ~Workbench() = default;

  [[nodiscard]] virtual Stream stream() const = 0;
  // Uncleared, and aligned for any vector. It must be freed before the workbench is.
  virtual Memory allocate(size_t bytes) = 0;
  // Either side is on the host or on the device. Like all work, it may go on until wait().
  virtual void copy(void* to, const void* from, size_t bytes) = 0;
  virtual void wait() = 0;
  // Gives a function that runs the work, waits for it, and tells the seconds that it took. On a GPU that replays a
  // graph, so the work must all go on stream() and never wait.
  virtual std::function<double()> record(std::function<void()> work) = 0;

  // These three run the device at its limits. Sizes are multiples of a MiB.
  virtual void stream_copy(std::byte* to, const std::byte* from, size_t bytes) = 0;
  virtual void stream_read(const std::byte* from, size_t bytes) = 0;
  // Does what products with float or quantized weights are made of, and tells how many additions and multiplications.
  virtual double multiply(bool is_quantized) = 0;
};

// Throws if the device has an obstacle.
std::unique_ptr<Workbench> open_workbench(Device device, int threads = 0);

namespace cpu {
std::unique_ptr<Workbench> open_workbench(int threads);
}
namespace cuda {
std::unique_ptr<Workbench> open_workbench(Device device);
}

}  // namespace quern
