// Large random tensors on a device. They are one small run of numbers over and over, so they take no time to make.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "backends/workbench.h"
#include "quern/tensor.h"

namespace quern::benchmark {

// Each kind of tensor has memory that the next of its kind takes over.
class Data {
 public:
  Data(Workbench& workbench, Device device) : workbench_(workbench), device_(device) {}

  // Normal numbers. Inputs of one call have different slots.
  Tensor input(DataType type, const Shape& shape, int slot = 0);
  Tensor output(DataType type, const Shape& shape, int slot = 0);
  Tensor ids(std::span<const int32_t> values, const Shape& shape, int slot = 0);
  Blocks blocks(Format format, const Shape& shape);

 private:
  enum class Kind { kInput, kOutput, kIds, kBlocks };

  struct Buffer {
    Workbench::Memory memory;
    size_t capacity = 0, filled = 0;
  };

  Buffer& reserve(Kind kind, int slot, size_t bytes);
  void tile(Buffer& buffer, std::span<const std::byte> run, size_t bytes);

  Workbench& workbench_;
  Device device_;
  std::map<std::pair<Kind, int>, Buffer> buffers_;
  Format blocks_format_{};
};

// The numbers below `count`, in no order.
std::vector<int32_t> shuffled(int64_t count);

}  // namespace quern::benchmark
