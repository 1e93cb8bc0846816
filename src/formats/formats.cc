#include "formats/formats.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <vector>

#include "quern/error.h"

namespace quern {
namespace {

template <class... Blocks>
constexpr auto describe(FormatList<Blocks...> /*list*/) {
  return std::array{FormatInfo{Blocks::kFormat, Blocks::kName, Blocks::kBlockWeights, sizeof(Blocks), alignof(Blocks),
                               Blocks::kIsInGguf}...};
}

constexpr auto kFormats = describe(AllFormats{});

const FormatInfo* find(Format format) {
  const auto* found = std::find_if(kFormats.begin(), kFormats.end(), [&](auto& info) { return info.format == format; });
  return found == kFormats.end() ? nullptr : found;
}

}  // namespace

std::span<const FormatInfo> all_formats() { return kFormats; }

std::optional<FormatInfo> find_format(uint32_t gguf_type) {
  const FormatInfo* info = find(Format{gguf_type});
  return info != nullptr && info->is_in_gguf ? std::optional(*info) : std::nullopt;
}

const FormatInfo& format_info(Format format) {
  const FormatInfo* info = find(format);
  if (info == nullptr) throw Error(fmt::format("tensor type {} is not supported", static_cast<uint32_t>(format)));
  return *info;
}

Format format_named(std::string_view name) {
  const auto is_same_letter = [](unsigned char given, char own) { return std::toupper(given) == own; };
  std::vector<std::string_view> names;
  for (const FormatInfo& info : kFormats) {
    if (std::ranges::equal(name, info.name, is_same_letter)) return info.format;
    names.push_back(info.name);
  }
  throw Error(fmt::format("unknown format '{}': use one of {}", name, fmt::join(names, ", ")));
}

void dequantize(Format format, const std::byte* blocks, std::span<float> weights) {
  visit_format(format, [&]<class Block>(std::type_identity<Block>) {
    const auto* block = reinterpret_cast<const Block*>(blocks);
    for (size_t start = 0; start < weights.size(); start += Block::kBlockWeights, ++block) {
      for (int i = 0; i < Block::kBlockWeights; ++i) weights[start + i] = weight_of(*block, i);
    }
  });
}

}  // namespace quern
