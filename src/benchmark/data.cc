#include "benchmark/data.h"

#include <algorithm>
#include <numeric>
#include <random>

#include "selftest/random_weights.h"

namespace quern::benchmark {
namespace {

// A prime number of the largest blocks, so that rows differ.
constexpr int64_t kRunWeights = 1021 * 256;

}  // namespace

Data::Buffer& Data::reserve(Kind kind, int slot, size_t bytes) {
  Buffer& buffer = buffers_[{kind, slot}];
  if (buffer.capacity < bytes) {
    buffer = {};
    buffer = {workbench_.allocate(bytes), bytes};
  }
  return buffer;
}

void Data::tile(Buffer& buffer, std::span<const std::byte> run, size_t bytes) {
  std::byte* memory = buffer.memory.get();
  workbench_.copy(memory, run.data(), std::min(run.size(), bytes));
  for (size_t done = run.size(); done < bytes; done *= 2) {
    workbench_.copy(memory + done, memory, std::min(done, bytes - done));
  }
  workbench_.wait();
  buffer.filled = bytes;
}

Tensor Data::input(DataType type, const Shape& shape, int slot) {
  const size_t bytes = shape.elements() * size_of(type);
  Buffer& buffer = reserve(Kind::kInput, 2 * slot + (type == DataType::kF16 ? 1 : 0), bytes);
  if (buffer.filled < bytes) {
    test::RandomWeights random(slot);
    const Matrix run = random.matrix(type == DataType::kF16 ? F16::kFormat : F32::kFormat, 1, kRunWeights, 1);
    tile(buffer, {run.data, run.bytes()}, bytes);
  }
  return {buffer.memory.get(), type, shape, device_};
}

Tensor Data::output(DataType type, const Shape& shape, int slot) {
  return {reserve(Kind::kOutput, slot, shape.elements() * size_of(type)).memory.get(), type, shape, device_};
}

Tensor Data::ids(std::span<const int32_t> values, const Shape& shape, int slot) {
  Buffer& buffer = reserve(Kind::kIds, slot, values.size_bytes());
  tile(buffer, std::as_bytes(values), values.size_bytes());
  return {buffer.memory.get(), DataType::kI32, shape, device_};
}

Blocks Data::blocks(Format format, const Shape& shape) {
  const size_t bytes = format_info(format).bytes(shape.elements());
  Buffer& buffer = reserve(Kind::kBlocks, 0, bytes);
  if (buffer.filled < bytes || blocks_format_ != format) {
    test::RandomWeights random(0);
    const Matrix run = random.matrix(format, 1, kRunWeights, 0.02F);
    tile(buffer, {run.data, run.bytes()}, bytes);
    blocks_format_ = format;
  }
  return {buffer.memory.get(), format, shape, device_};
}

std::vector<int32_t> shuffled(int64_t count) {
  std::vector<int32_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  std::shuffle(numbers.begin(), numbers.end(), std::mt19937());
  return numbers;
}

}  // namespace quern::benchmark
