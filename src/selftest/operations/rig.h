#pragma once

#include <stdexcept>

#include "backends/workbench.h"

namespace quern::test {

struct Skipped : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The device under test, which all cases share.
class Rig {
 public:
  // An offset of this many bytes fits no 32-bit count of elements.
  static constexpr int64_t kFar = int64_t{1} << 33;
  static constexpr int64_t kRoomAfterFar = 64 << 20;

  explicit Rig(Device device) : device_(device), workbench_(open_workbench(device)) {}

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] Workbench& workbench() const { return *workbench_; }
  // These throw Skipped unless the device has this much free, and some to spare.
  void require_memory(size_t bytes) const;
  [[nodiscard]] Workbench::Memory allocate_or_skip(size_t bytes) const;
  // kFar + kRoomAfterFar bytes, of which cases touch only a few.
  std::byte* expanse();

 private:
  Device device_;
  std::unique_ptr<Workbench> workbench_;
  Workbench::Memory expanse_;
};

}  // namespace quern::test
