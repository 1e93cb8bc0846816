#include "gguf/shards.h"

#include <fmt/core.h>

#include <charconv>

#include "quern/error.h"

namespace quern {
namespace {

std::string suffix(int number, int count) { return fmt::format("-{:05}-of-{:05}.gguf", number, count); }

// A copy under another shard's name, or a shard of another split, says something else of itself.
void check_place(const Metadata& shard, const std::string& path, int64_t index, const Metadata& named) {
  const auto expect = [&](std::string_view key, int64_t expected) {
    const auto* found = shard.find<int64_t>(key);
    if (found != nullptr && *found == expected) return;
    throw Error(fmt::format("{} doesn't belong in its place in the split model: its {} is {}, not {}", path, key,
                            found != nullptr ? std::to_string(*found) : "missing", expected));
  };
  expect("split.no", index);
  for (const char* key : {"split.count", "split.tensors.count"}) expect(key, named.get<int64_t>(key));
}

}  // namespace

std::optional<ShardName> ShardName::parse(std::string_view path) {
  constexpr size_t kSuffixBytes = 20, kDigits = 5, kNumberAt = 1, kCountAt = 10;
  if (path.size() < kSuffixBytes) return std::nullopt;
  const std::string_view end = path.substr(path.size() - kSuffixBytes);
  ShardName name{.stem = std::string(path.substr(0, path.size() - kSuffixBytes))};
  std::from_chars(&end[kNumberAt], &end[kNumberAt + kDigits], name.number);
  std::from_chars(&end[kCountAt], &end[kCountAt + kDigits], name.count);
  if (end != suffix(name.number, name.count) || name.number < 1 || name.number > name.count) return std::nullopt;
  return name;
}

std::vector<std::string> ShardName::siblings() const {
  std::vector<std::string> paths;
  for (int i = 1; i <= count; ++i) paths.push_back(stem + suffix(i, count));
  return paths;
}

ModelFile join_shards(const std::filesystem::path& path, ModelFile (*read)(const std::filesystem::path&)) {
  ModelFile named = read(path);
  const auto count = named.metadata.get_or<int64_t>("split.count", 1);
  if (count <= 1) return named;
  const std::optional<ShardName> name = ShardName::parse(path.string());
  if (!name || name->count != count) {
    throw Error(
        fmt::format("{} is a shard of a model split into {} files, whose names must end like -00001-of-{:05}.gguf",
                    path.string(), count, count));
  }

  const auto mappings = std::make_shared<std::vector<std::shared_ptr<const void>>>();
  ModelFile model{.storage = mappings};
  for (const std::string& sibling : name->siblings()) {
    const int64_t index = std::ssize(*mappings);
    if (!std::filesystem::exists(sibling)) {
      throw Error(fmt::format("shard {} of the model's {} is missing: {}", index + 1, count, sibling));
    }
    ModelFile shard = index + 1 == name->number ? named : read(sibling);
    check_place(shard.metadata, sibling, index, named.metadata);
    model.tensors.merge(shard.tensors);
    if (!shard.tensors.empty()) {
      throw Error(fmt::format("{}: tensor {} is in an earlier shard too", sibling, shard.tensors.begin()->first));
    }
    if (index == 0) model.metadata = std::move(shard.metadata);
    mappings->push_back(shard.storage);
  }
  if (const int64_t expected = model.metadata.get<int64_t>("split.tensors.count");
      expected != std::ssize(model.tensors)) {
    throw Error(fmt::format("the shards of {} hold {} tensors instead of {}, so they aren't of one model", name->stem,
                            model.tensors.size(), expected));
  }
  return model;
}

}  // namespace quern
