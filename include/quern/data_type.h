#pragma once

namespace quern {

// Only the reference takes kF64.
enum class DataType { kF32, kF16, kBF16, kF64, kI16, kI32, kI64 };

constexpr int size_of(DataType type) {
  if (type == DataType::kF64 || type == DataType::kI64) return 8;
  return type == DataType::kF32 || type == DataType::kI32 ? 4 : 2;
}

}  // namespace quern
