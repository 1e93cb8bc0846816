#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace quern {

// A way to store weights. Its value is its GGUF type id, if it has one.
enum class Format : uint32_t {};

struct FormatInfo {
  Format format;
  std::string_view name;
  int block_weights;
  int block_bytes;
  int alignment;  // that blocks need, in bytes
  bool is_in_gguf;

  // `weights` is a multiple of block_weights.
  [[nodiscard]] size_t bytes(int64_t weights) const {
    return static_cast<size_t>(weights / block_weights) * block_bytes;
  }
};

std::span<const FormatInfo> all_formats();
// These throw if there is no such format. A name such as "Q4_K" may be in either case.
const FormatInfo& format_info(Format format);
Format format_named(std::string_view name);

}  // namespace quern
