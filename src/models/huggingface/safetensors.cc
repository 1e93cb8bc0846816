#include "models/huggingface/safetensors.h"

#include <fmt/core.h>
#include <fmt/ranges.h>

#include <cstring>
#include <set>

#include "models/huggingface/json.h"

namespace quern {
namespace {

// The float formats have the same names in both kinds of file.
std::optional<FormatInfo> float_format(std::string_view type) {
  for (const FormatInfo& info : all_formats()) {
    if (info.block_weights == 1 && info.name == type) return info;
  }
  return std::nullopt;
}

bool fills(const std::vector<int64_t>& shape, uint64_t element_bytes, uint64_t bytes) {
  uint64_t total = element_bytes;
  for (const int64_t length : shape) {
    if (length <= 0 || __builtin_mul_overflow(total, length, &total)) return false;
  }
  return total == bytes;
}

std::vector<int64_t> integers(const Json& array) {
  if (!array.is_array() || !std::ranges::all_of(array, &Json::is_number_integer)) {
    throw Error(fmt::format("{:.80} is not a list of integers", array.dump()));
  }
  return array.get<std::vector<int64_t>>();
}

SafeTensor read_entry(const std::string& name, const Json& entry, std::span<const std::byte> data) {
  const std::vector<int64_t> range = integers(entry.at("data_offsets"));
  if (range.size() != 2 || range[0] < 0 || range[0] > range[1]) {
    throw Error(fmt::format("tensor {:?} has the impossible offsets {}", name, range));
  }
  if (range[1] > std::ssize(data)) {
    throw Error(fmt::format("the file is cut off: tensor {:?} ends at byte {} of the data, which has {}", name,
                            range[1], data.size()));
  }
  SafeTensor tensor{.type = entry.at("dtype").get<std::string>(),
                    .shape = integers(entry.at("shape")),
                    .data = data.subspan(range[0], range[1] - range[0])};
  if (const auto info = float_format(tensor.type)) {
    tensor.format = info->format;
    if (!fills(tensor.shape, info->block_bytes, tensor.data.size())) {
      throw Error(fmt::format("tensor {:?} has {} bytes, which is wrong for {} of shape {}", name, tensor.data.size(),
                              tensor.type, tensor.shape));
    }
  }
  return tensor;
}

void read_file(const MappedFile& file, SafeTensors& tensors) {
  uint64_t header_bytes = 0;
  if (file.bytes().size() < sizeof header_bytes) throw Error("the file is cut off before its header");
  std::memcpy(&header_bytes, file.bytes().data(), sizeof header_bytes);
  if (header_bytes > file.bytes().size() - sizeof header_bytes) {
    throw Error(fmt::format("the file is cut off or not safetensors: its header claims {} bytes", header_bytes));
  }
  Json header = parse_json_object(file.text().substr(sizeof header_bytes, header_bytes));
  header.erase("__metadata__");

  const auto data = file.bytes().subspan(sizeof header_bytes + header_bytes);
  uint64_t claimed = 0;
  for (const auto& [name, entry] : header.items()) {
    SafeTensor tensor = read_entry(name, entry, data);
    tensor.storage = file.storage();
    claimed += tensor.data.size();
    if (claimed > data.size()) throw Error("its tensors overlap");
    if (!tensors.emplace(name, std::move(tensor)).second) throw Error(fmt::format("tensor {:?} appears twice", name));
  }
}

std::set<std::string> shard_names(const Json& index) {
  std::set<std::string> names;
  for (const Json& entry : index.at("weight_map")) {
    const auto name = entry.get<std::string>();
    if (!is_plain_name(name)) throw Error(fmt::format("the shard {:?} is not a plain file name", name));
    names.insert(name);
  }
  return names;
}

std::vector<std::filesystem::path> weight_files(Repository& repository) {
  if (const auto single = repository.find(Repository::kWeights)) return {*single};
  const auto index = repository.find(Repository::kWeightsIndex);
  if (!index)
    throw Error(fmt::format("{} has no {}; other weight files are not read", repository.name(), Repository::kWeights));
  std::vector<std::filesystem::path> paths;
  for (const std::string& name : read_json(*index, shard_names)) paths.push_back(repository.get(name));
  return paths;
}

}  // namespace

SafeTensors read_safetensors(Repository& repository) {
  SafeTensors tensors;
  for (const auto& path : weight_files(repository)) {
    read_mapped(path, [&](const MappedFile& file) { with_json_errors([&] { read_file(file, tensors); }); });
  }
  return tensors;
}

}  // namespace quern
