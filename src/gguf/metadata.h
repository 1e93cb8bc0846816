#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace quern {

// A model's key-value pairs under their GGUF names. Numbers are widened, so a reader needn't know a writer's widths.
class Metadata {
 public:
  using Value = std::variant<bool, int64_t, double, std::string, std::vector<int64_t>, std::vector<double>,
                             std::vector<std::string>>;
  using Entries = std::map<std::string, Value, std::less<>>;

  void set(std::string key, Value value) { entries_.insert_or_assign(std::move(key), std::move(value)); }
  [[nodiscard]] const Entries& entries() const { return entries_; }

  // T is one of Value's types. Null if the key is absent; throws, naming the key, if it holds another type.
  template <class T>
  [[nodiscard]] const T* find(std::string_view key) const;

  // Also throws if the key is absent.
  template <class T>
  [[nodiscard]] const T& get(std::string_view key) const;

  template <class T>
  [[nodiscard]] T get_or(std::string_view key, T fallback) const {
    const T* value = find<T>(key);
    return value != nullptr ? *value : fallback;
  }

 private:
  Entries entries_;
};

}  // namespace quern
