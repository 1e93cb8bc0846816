#include "models/huggingface/json.h"

#include <fmt/core.h>

namespace quern {
namespace {

constexpr size_t kMaxBytes = size_t{256} << 20;
constexpr int kMaxDepth = 64;

// The library parses in a loop, but copies, compares and prints by recursion.
void check_depth(const Json& value, int depth) {
  if (!value.is_structured()) return;
  if (depth > kMaxDepth) throw Error(fmt::format("the JSON nests deeper than {} levels", kMaxDepth));
  for (const Json& child : value) check_depth(child, depth + 1);
}

}  // namespace

Json parse_json_object(std::string_view text) {
  if (text.size() > kMaxBytes) throw Error(fmt::format("the JSON is over the limit of {} MiB", kMaxBytes >> 20));
  Json object = with_json_errors([&] { return Json::parse(text); });
  if (!object.is_object()) throw Error("the JSON is not an object");
  check_depth(object, 1);
  return object;
}

const Json& member(const Json& object, const std::string& key) {
  static const Json kNull;
  const auto found = object.find(key);
  return found == object.end() ? kNull : *found;
}

}  // namespace quern
