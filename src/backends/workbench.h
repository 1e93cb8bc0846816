// What the conformance suite and the benchmark need of a device, and a user of the operations brings along: memory and
// a stream.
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
  // Either side is on the host or on the device. Memory of the host is done with when this returns.
  virtual void copy(void* to, const void* from, size_t bytes) = 0;
  virtual void wait() = 0;
  // Gives a function that runs the work, waits for it, and tells the seconds that it took. On a GPU that replays a
  // graph, so the work must all go on stream() and never wait.
  virtual std::function<double()> record(std::function<void()> work) = 0;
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
