#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string_view>

#include "gguf/mapped_file.h"

namespace quern {

using Json = nlohmann::json;

// Throws Error if the text isn't a JSON object, or passes 256 MiB or 64 levels of nesting.
Json parse_json_object(std::string_view text);

// Null if `object` has no such member.
const Json& member(const Json& object, const std::string& key);

// Returns read(), turning the JSON library's complaints about missing or mistyped members into Errors.
template <class Reader>
auto with_json_errors(const Reader& read) {
  try {
    return read();
  } catch (const Json::exception& error) {
    throw Error(std::string("invalid contents: ") + error.what());
  }
}

// Returns read(object) for the JSON file at `path`. Every Error names the file.
template <class Reader>
auto read_json(const std::filesystem::path& path, const Reader& read) {
  return read_mapped(path, [&](const MappedFile& file) {
    return with_json_errors([&] { return read(parse_json_object(file.text())); });
  });
}

}  // namespace quern
