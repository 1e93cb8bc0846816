#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <numeric>

#include "cli/commands.h"
#include "cli/console.h"
#include "cli/progress_bar.h"
#include "engine/capacity.h"
#include "quern/error.h"

namespace quern::cli {
namespace {

constexpr size_t kShownBytes = 80;
constexpr size_t kShownElements = 4;

// A file's strings may hold anything, so they reach a terminal only escaped.
std::string escaped(const std::string& text) {
  const std::string quoted = nlohmann::json(text).dump(-1, ' ', true, nlohmann::json::error_handler_t::replace);
  return quoted.substr(1, quoted.size() - 2);
}

std::string shown(bool value) { return fmt::to_string(value); }
std::string shown(int64_t value) { return fmt::to_string(value); }
std::string shown(double value) { return fmt::format("{:.7g}", value); }

std::string shown(const std::string& text) {
  const std::string start = '"' + escaped(text.substr(0, kShownBytes)) + '"';
  return text.size() <= kShownBytes ? start : fmt::format("{}... ({} bytes)", start, text.size());
}

template <class Element>
std::string shown(const std::vector<Element>& values) {
  std::vector<std::string> first;
  for (size_t i = 0; i < std::min(values.size(), kShownElements); ++i) first.push_back(shown(values[i]));
  if (values.size() > first.size()) first.push_back(fmt::format("... {} in all", values.size()));
  return fmt::format("[{}]", fmt::join(first, ", "));
}

std::string mebibytes(size_t bytes) { return fmt::format("{:.2f} MiB", static_cast<double>(bytes) / (1 << 20)); }

std::string metadata_section(const Metadata& metadata) {
  std::string text = "Metadata\n";
  for (const auto& [key, value] : metadata.entries()) {
    text += fmt::format("  {:<44} {}\n", escaped(key), std::visit([](const auto& held) { return shown(held); }, value));
  }
  return text;
}

std::string tensor_sections(const ModelFile& file) {
  struct Totals {
    size_t tensors = 0, weights = 0, bytes = 0;
  };
  std::map<std::string_view, Totals> formats;
  std::string text = "\nTensors (row length first)\n";
  for (const auto& [name, tensor] : file.tensors) {
    const std::string_view format = format_info(tensor.format).name;
    text += fmt::format("  {:<32} {:<7} {:<20} {:>14}\n", escaped(name), format,
                        fmt::to_string(fmt::join(tensor.shape, " x ")), mebibytes(tensor.data.size()));
    Totals& totals = formats[format];
    ++totals.tensors;
    totals.weights += std::accumulate(tensor.shape.begin(), tensor.shape.end(), size_t{1}, std::multiplies());
    totals.bytes += tensor.data.size();
  }
  text += "\nFormats\n";
  for (const auto& [format, totals] : formats) {
    text += fmt::format("  {:<7} {:>5} tensors {:>14} weights {:>14}\n", format, totals.tensors, totals.weights,
                        mebibytes(totals.bytes));
  }
  return text;
}

std::string memory_section(const ModelFile& file) {
  PlannedModel model;
  try {
    model = build_plan(file);
  } catch (const Error& error) {
    return fmt::format("\nThis model can't be run: {}\n", escaped(error.what()));
  }
  std::string text = fmt::format("\nMemory\n  {:<32} {:>14}\n", "weights", mebibytes(weight_bytes(model.plan)));
  const auto add_cache = [&](int context) {
    text += fmt::format("  {:<32} {:>14}\n", fmt::format("KV cache for {} tokens", context),
                        mebibytes(kv_bytes(model.plan, {.context = context})));
  };
  if (const int usual = SessionOptions().preferred_context; usual < model.trained_context) add_cache(usual);
  add_cache(model.trained_context);
  return text;
}

}  // namespace

void inspect(const InspectArguments& arguments) {
  const ModelFile file = open_model(arguments.source, download_bar());
  print(metadata_section(file.metadata));
  print(file.tensors.empty() ? "\nThe file has no tensors.\n" : tensor_sections(file) + memory_section(file));
}

}  // namespace quern::cli
