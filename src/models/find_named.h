#pragma once

#include <fmt/core.h>
#include <fmt/ranges.h>

#include <string_view>
#include <vector>

#include "quern/error.h"

namespace quern {

// The entry whose `field` is `name`. Otherwise throws an error that calls the name `what` and lists the choices.
template <class Table, class Entry>
const Entry& find_named(const Table& table, std::string_view Entry::*field, std::string_view name,
                        std::string_view what) {
  std::vector<std::string_view> supported;
  for (const Entry& entry : table) {
    if (entry.*field == name) return entry;
    supported.push_back(entry.*field);
  }
  throw Error(
      fmt::format("{} {:?} is not supported; the supported ones are {}", what, name, fmt::join(supported, ", ")));
}

}  // namespace quern
