#include "gguf/metadata.h"

#include <fmt/core.h>

#include <array>

#include "quern/error.h"

namespace quern {
namespace {

std::string_view type_name(const Metadata::Value& value) {
  constexpr std::array<std::string_view, std::variant_size_v<Metadata::Value>> kNames = {
      "a boolean",          "an integer",         "a float", "a string", "an array of integers",
      "an array of floats", "an array of strings"};
  return kNames.at(value.index());
}

}  // namespace

template <class T>
const T* Metadata::find(std::string_view key) const {
  const auto entry = entries_.find(key);
  if (entry == entries_.end()) return nullptr;
  const T* value = std::get_if<T>(&entry->second);
  if (value == nullptr) {
    throw Error(fmt::format("metadata key {} holds {}, not {}", key, type_name(entry->second), type_name(T{})));
  }
  return value;
}

template <class T>
const T& Metadata::get(std::string_view key) const {
  const T* value = find<T>(key);
  if (value == nullptr) throw Error(fmt::format("metadata key {} is missing", key));
  return *value;
}

// NOLINTBEGIN(bugprone-macro-parentheses): T is a type
#define QUERN_METADATA_TYPE(T)                                 \
  template const T* Metadata::find<T>(std::string_view) const; \
  template const T& Metadata::get<T>(std::string_view) const
// NOLINTEND(bugprone-macro-parentheses)
QUERN_METADATA_TYPE(bool);
QUERN_METADATA_TYPE(int64_t);
QUERN_METADATA_TYPE(double);
QUERN_METADATA_TYPE(std::string);
QUERN_METADATA_TYPE(std::vector<int64_t>);
QUERN_METADATA_TYPE(std::vector<double>);
QUERN_METADATA_TYPE(std::vector<std::string>);

}  // namespace quern
