#include <fmt/core.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <limits>

#include "gguf/mapped_file.h"
#include "gguf/model_file.h"
#include "gguf/shards.h"
#include "quern/error.h"

namespace quern {
namespace {

static_assert(std::endian::native == std::endian::little);

// Far above any real header, and low enough that a damaged count in a huge file can't exhaust memory.
constexpr uint64_t kMaxHeaderBytes = uint64_t{256} << 20;
constexpr uint32_t kMaxDimensions = 4;
constexpr int64_t kDefaultAlignment = 32;

// GGUF's tensor types by id, to name the ones that Quern lacks.
constexpr auto kTypeNames = std::to_array<std::string_view>({
    "F32",        "F16",        "Q4_0",       "Q4_1",  "Q4_2",     "Q4_3",     "Q5_0",     "Q5_1",    "Q8_0",
    "Q8_1",       "Q2_K",       "Q3_K",       "Q4_K",  "Q5_K",     "Q6_K",     "Q8_K",     "IQ2_XXS", "IQ2_XS",
    "IQ3_XXS",    "IQ1_S",      "IQ4_NL",     "IQ3_S", "IQ2_S",    "IQ4_XS",   "I8",       "I16",     "I32",
    "I64",        "F64",        "IQ1_M",      "BF16",  "Q4_0_4_4", "Q4_0_4_8", "Q4_0_8_8", "TQ1_0",   "TQ2_0",
    "IQ4_NL_4_4", "IQ4_NL_4_8", "IQ4_NL_8_8", "MXFP4", "NVFP4",    "Q1_0",     "Q2_0",     "F8_E4M3",
});

enum class ValueType : uint8_t { kU8, kI8, kU16, kI16, kU32, kI32, kF32, kBool, kString, kArray, kU64, kI64, kF64 };

// Reads the header in order, never past the file's end.
class Cursor {
 public:
  explicit Cursor(std::string_view file) : file_(file) {}

  [[nodiscard]] uint64_t position() const { return position_; }

  // Throws unless `count` items of at least `item_bytes` each can follow.
  void require(uint64_t count, uint64_t item_bytes, std::string_view what) const {
    if (count > (file_.size() - position_) / item_bytes) {
      throw Error(fmt::format("the file is cut off or damaged: {} at byte {} would run past its end, at byte {}", what,
                              position_, file_.size()));
    }
    if (count > (kMaxHeaderBytes - position_) / item_bytes) {
      throw Error(fmt::format("{} at byte {} would take the header past its limit of {} MiB", what, position_,
                              kMaxHeaderBytes >> 20));
    }
  }

  template <class T>
  T read() {
    if constexpr (std::is_same_v<T, std::string>) {
      return T(take(read<uint64_t>(), "a string"));
    } else {
      T value{};
      std::memcpy(&value, take(sizeof value, "a number").data(), sizeof value);
      return value;
    }
  }

 private:
  std::string_view take(uint64_t bytes, std::string_view what) {
    require(bytes, 1, what);
    position_ += bytes;
    return file_.substr(position_ - bytes, bytes);
  }

  std::string_view file_;
  uint64_t position_ = 0;
};

void read_signature(Cursor& cursor) {
  const auto magic = cursor.read<std::array<char, 4>>();
  const std::string_view name(magic.data(), magic.size());
  if (name == "lmgg" || name == "fmgg" || name == "tjgg") {
    throw Error("this is an old GGML file, not GGUF; convert the model again");
  }
  if (name != "GGUF") throw Error("not a GGUF file");
  const auto version = cursor.read<uint32_t>();
  if (version != 0 && (version & 0xffffU) == 0) throw Error("big-endian GGUF files are not supported");
  if (version != 2 && version != 3) {
    throw Error(fmt::format("GGUF version {} is not supported, only versions 2 and 3", version));
  }
}

ValueType read_type(Cursor& cursor) {
  const auto type = cursor.read<uint32_t>();
  if (type > static_cast<uint32_t>(ValueType::kF64)) throw Error(fmt::format("value type {} is unknown", type));
  return static_cast<ValueType>(type);
}

template <class Stored, class Widened>
Metadata::Value read_as(Cursor& cursor, bool is_array) {
  if (!is_array) return static_cast<Widened>(cursor.read<Stored>());
  const auto count = cursor.read<uint64_t>();
  cursor.require(count, std::is_arithmetic_v<Stored> ? sizeof(Stored) : sizeof(uint64_t), "an array");
  using Element = std::conditional_t<std::is_same_v<Widened, bool>, int64_t, Widened>;
  std::vector<Element> values(count);
  std::ranges::generate(values, [&] { return static_cast<Element>(cursor.read<Stored>()); });
  return values;
}

Metadata::Value read_value(Cursor& cursor) {
  const ValueType outer = read_type(cursor);
  const bool is_array = outer == ValueType::kArray;
  switch (is_array ? read_type(cursor) : outer) {
    case ValueType::kU8:
      return read_as<uint8_t, int64_t>(cursor, is_array);
    case ValueType::kI8:
      return read_as<int8_t, int64_t>(cursor, is_array);
    case ValueType::kU16:
      return read_as<uint16_t, int64_t>(cursor, is_array);
    case ValueType::kI16:
      return read_as<int16_t, int64_t>(cursor, is_array);
    case ValueType::kU32:
      return read_as<uint32_t, int64_t>(cursor, is_array);
    case ValueType::kI32:
      return read_as<int32_t, int64_t>(cursor, is_array);
    case ValueType::kU64:
    case ValueType::kI64:
      return read_as<int64_t, int64_t>(cursor, is_array);
    case ValueType::kF32:
      return read_as<float, double>(cursor, is_array);
    case ValueType::kF64:
      return read_as<double, double>(cursor, is_array);
    case ValueType::kBool:
      return read_as<uint8_t, bool>(cursor, is_array);
    case ValueType::kString:
      return read_as<std::string, std::string>(cursor, is_array);
    case ValueType::kArray:
      break;
  }
  throw Error("arrays of arrays are not supported");
}

// Names end up in messages, so a damaged one must not be huge or hold terminal controls.
std::string read_name(Cursor& cursor) {
  constexpr size_t kMaxNameBytes = 65535;
  const uint64_t position = cursor.position();
  auto name = cursor.read<std::string>();
  if (name.empty() || name.size() > kMaxNameBytes || std::ranges::any_of(name, [](uint8_t c) { return c < ' '; })) {
    throw Error(fmt::format("the file is damaged: no valid name at byte {}", position));
  }
  return name;
}

Metadata read_metadata(Cursor& cursor, uint64_t count) {
  cursor.require(count, 1, "the metadata");
  Metadata metadata;
  for (uint64_t i = 0; i < count; ++i) {
    const std::string key = read_name(cursor);
    if (metadata.entries().contains(key)) throw Error(fmt::format("metadata key {} appears twice", key));
    try {
      metadata.set(key, read_value(cursor));
    } catch (const Error& error) {
      throw Error(fmt::format("metadata key {}: {}", key, error.what()));
    }
  }
  return metadata;
}

struct TableEntry {
  std::string name;
  StoredTensor tensor;
  uint64_t offset = 0;  // from the start of the data
  uint64_t bytes = 0;
};

FormatInfo tensor_format(const std::string& name, uint32_t type) {
  if (const auto info = find_format(type)) return *info;
  std::vector<std::string_view> supported;
  for (const FormatInfo& info : all_formats()) {
    if (info.is_in_gguf) supported.push_back(info.name);
  }
  throw Error(fmt::format("tensor {} has type {}, which is not supported; the supported types are {}", name,
                          type < kTypeNames.size() ? std::string(kTypeNames.at(type)) : std::to_string(type),
                          fmt::join(supported, ", ")));
}

TableEntry read_table_entry(Cursor& cursor) {
  TableEntry entry{.name = read_name(cursor)};
  const auto dimensions = cursor.read<uint32_t>();
  if (dimensions > kMaxDimensions) {
    throw Error(fmt::format("tensor {} has {} dimensions; the limit is {}", entry.name, dimensions, kMaxDimensions));
  }
  std::vector<uint64_t> shape(dimensions);
  std::ranges::generate(shape, [&] { return cursor.read<uint64_t>(); });
  if (shape.empty()) shape = {1};
  const FormatInfo format = tensor_format(entry.name, cursor.read<uint32_t>());
  entry.offset = cursor.read<uint64_t>();

  // Under this bound, no count of weights or bytes overflows.
  constexpr uint64_t kMaxWeights = uint64_t{1} << 48;
  uint64_t weights = 1;
  for (const uint64_t length : shape) {
    if (length == 0 || length > kMaxWeights / weights) {
      throw Error(fmt::format("tensor {} has the impossible shape {}", entry.name, shape));
    }
    weights *= length;
  }
  if (shape[0] % format.block_weights != 0) {
    throw Error(fmt::format("tensor {} has rows of {} weights, not a multiple of {}'s block of {}", entry.name,
                            shape[0], format.name, format.block_weights));
  }
  entry.tensor = {.format = format.format, .shape = {shape.begin(), shape.end()}};
  entry.bytes = format.bytes(static_cast<int64_t>(weights));
  return entry;
}

uint64_t alignment_of(const Metadata& metadata) {
  const auto alignment = metadata.get_or<int64_t>("general.alignment", kDefaultAlignment);
  if (alignment <= 0 || alignment % 8 != 0 || alignment > std::numeric_limits<uint32_t>::max()) {
    throw Error(fmt::format("general.alignment is {}, not a positive 32-bit multiple of 8", alignment));
  }
  return alignment;
}

ModelFile parse(const MappedFile& file) {
  Cursor cursor(file.text());
  read_signature(cursor);
  const auto tensor_count = cursor.read<uint64_t>();
  const auto key_count = cursor.read<uint64_t>();
  ModelFile model{.metadata = read_metadata(cursor, key_count), .storage = file.storage()};

  cursor.require(tensor_count, 1, "the tensor table");
  std::vector<TableEntry> table;
  while (table.size() < tensor_count) table.push_back(read_table_entry(cursor));
  std::ranges::stable_sort(table, {}, &TableEntry::offset);

  const uint64_t alignment = alignment_of(model.metadata);
  const uint64_t data_start = (cursor.position() + alignment - 1) / alignment * alignment;
  const auto data = file.bytes().subspan(std::min<uint64_t>(data_start, file.bytes().size()));
  uint64_t used = 0;
  for (auto& [name, tensor, offset, bytes] : table) {
    if (offset % alignment != 0) {
      throw Error(fmt::format("tensor {} is at offset {}, which is not aligned to {} bytes", name, offset, alignment));
    }
    if (offset > data.size() || bytes > data.size() - offset) {
      throw Error(
          fmt::format("the file is cut off: tensor {} needs {} bytes at offset {} of the data, which ends at {}", name,
                      bytes, offset, data.size()));
    }
    if (offset < used) throw Error(fmt::format("tensor {} overlaps another tensor", name));
    used = offset + bytes;
    tensor.data = data.subspan(offset, bytes);
    if (!model.tensors.emplace(name, std::move(tensor)).second)
      throw Error(fmt::format("tensor {} appears twice", name));
  }
  return model;
}

}  // namespace

ModelFile read_gguf(const std::filesystem::path& path) {
  return join_shards(path, [](const std::filesystem::path& shard) { return read_mapped(shard, parse); });
}

}  // namespace quern
