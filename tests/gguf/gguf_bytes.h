// Writes GGUF files byte by byte, damaged ones too.
#pragma once

#include "gguf/file_testing.h"
#include "gguf/model_file.h"

namespace quern {

constexpr uint32_t kU8 = 0, kI8 = 1, kU16 = 2, kI16 = 3, kU32 = 4, kI32 = 5, kF32 = 6, kBool = 7, kString = 8,
                   kArray = 9, kU64 = 10, kI64 = 11, kF64 = 12;

inline std::string text(const std::string& value) { return bytes_of<uint64_t>(value.size()) + value; }
inline std::string entry(const std::string& key, uint32_t type, const std::string& value) {
  return text(key) + bytes_of(type) + value;
}
inline std::string array_of(uint32_t type, uint64_t count) { return bytes_of(type) + bytes_of(count); }

inline std::string tensor(const std::string& name, const std::vector<uint64_t>& shape, Format format, uint64_t offset) {
  std::string bytes = text(name) + bytes_of<uint32_t>(shape.size());
  for (const uint64_t length : shape) bytes += bytes_of(length);
  return bytes + bytes_of(format) + bytes_of(offset);
}

struct Gguf {
  uint32_t version = 3;
  std::vector<std::string> entries, tensors;
  size_t alignment = 32;
  std::string data = std::string(256, '\1');

  [[nodiscard]] std::string bytes() const {
    std::string file =
        "GGUF" + bytes_of(version) + bytes_of<uint64_t>(tensors.size()) + bytes_of<uint64_t>(entries.size());
    for (const std::string& part : entries) file += part;
    for (const std::string& part : tensors) file += part;
    file.resize((file.size() + alignment - 1) / alignment * alignment);
    return file + data;
  }
};

// One of `count` shards that have one tensor each.
inline Gguf shard(uint16_t index, uint16_t count, const std::string& tensor_name) {
  return {.entries = {entry("split.no", kU16, bytes_of(index)), entry("split.count", kU16, bytes_of(count)),
                      entry("split.tensors.count", kI32, bytes_of<int32_t>(count))},
          .tensors = {tensor(tensor_name, {1}, F32::kFormat, 0)},
          .data = tensor_name + "..."};
}

}  // namespace quern
