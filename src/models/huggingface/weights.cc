#include "models/huggingface/weights.h"

#include <fmt/core.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <future>
#include <thread>

#include "formats/quantize.h"
#include "quern/error.h"

namespace quern {
namespace {

using enum Rearrangement;
using Buffers = std::vector<std::unique_ptr<std::byte[]>>;

// Rows converted together: few enough to stay in cache, and enough that transposing reads whole cache lines.
constexpr int64_t kBandRows = 32;

struct GgufName {
  std::string name;
  Rearrangement rearrangement = kNone;
};

GgufName gguf_name(const std::string& source, const SourceLayout& layout) {
  const size_t start = source.starts_with(layout.tensor_prefix) ? layout.tensor_prefix.size() : 0;
  const size_t end = std::clamp(source.rfind('.'), start, source.size());
  const std::string module = source.substr(start, end - start);
  const size_t digits = std::min(module.find_first_of("0123456789"), module.size());
  const std::string layer = module.substr(digits, module.find('.', digits) - digits);
  for (const ModuleName& known : layout.modules) {
    if (fmt::format(fmt::runtime(known.source), layer) == module) {
      return {fmt::format(fmt::runtime(known.gguf), layer) + source.substr(end), known.rearrangement};
    }
  }
  throw Error(fmt::format("it has no place in a {} model", layout.model_type));
}

// One tensor's way into GGUF's layout. A vector is treated as a column, so that a bias moves as its matrix's rows do.
class Conversion {
 public:
  Conversion(std::string source_name, const SafeTensor& source, const GgufName& target, const SourceConfig& config)
      : source_name_(std::move(source_name)), source_(source.data.data()), is_vector_(source.shape.size() == 1) {
    if (!source.format) throw Error(fmt::format("its type is {:?}, not F32, F16 or BF16", source.type));
    if (!is_vector_ && source.shape.size() != 2) throw Error(fmt::format("its shape is {}", source.shape));
    source_format_ = *source.format;
    rows_ = source.shape[0];
    columns_ = is_vector_ ? 1 : source.shape[1];
    transposed_ = target.rearrangement == kTranspose && !is_vector_;
    if (transposed_) std::swap(rows_, columns_);
    if (target.rearrangement == kPairHalves &&
        find_architecture(config.layout->model_type).rope == RopeLayout::kAdjacent) {
      paired_rows_ = config.model.head_size;
      if (rows_ % paired_rows_ != 0)
        throw Error(fmt::format("its {} rows aren't whole heads of {}", rows_, paired_rows_));
    }
    const bool quantized = columns_ % Q8_0::kBlockWeights == 0 && target.name != "position_embd.weight";
    format_ = quantized ? Q8_0::kFormat : source_format_;
  }

  [[nodiscard]] const std::string& source_name() const { return source_name_; }
  [[nodiscard]] int64_t rows() const { return rows_; }

  // The tensor that convert_band() fills.
  StoredTensor allocate(Buffers& buffers) {
    const size_t bytes = format_info(format_).bytes(rows_ * columns_);
    target_ = buffers.emplace_back(std::make_unique_for_overwrite<std::byte[]>(bytes)).get();
    return {format_, is_vector_ ? std::vector{rows_} : std::vector{columns_, rows_}, {target_, bytes}};
  }

  void convert_band(int64_t first) const {
    const int64_t rows = std::min(kBandRows, rows_ - first);
    std::byte* target = target_ + format_info(format_).bytes(first * columns_);
    if (format_ == source_format_) return gather(first, rows, target);

    const size_t row_bytes = format_info(source_format_).bytes(columns_);
    const auto gathered = std::make_unique_for_overwrite<std::byte[]>(rows * row_bytes);
    gather(first, rows, gathered.get());
    std::vector<float> weights(columns_);
    const size_t blocks = columns_ / Q8_0::kBlockWeights;
    for (int64_t row = 0; row < rows; ++row) {
      dequantize(source_format_, gathered.get() + row * row_bytes, weights);
      quantize(weights, {reinterpret_cast<Q8_0*>(target) + row * blocks, blocks});
    }
  }

 private:
  [[nodiscard]] int64_t source_row(int64_t row) const {
    if (paired_rows_ == 0) return row;
    const int64_t in_head = row % paired_rows_;
    return row - in_head + in_head / 2 + in_head % 2 * (paired_rows_ / 2);
  }

  // Copies rows in GGUF's order, still in the source's type.
  void gather(int64_t first, int64_t rows, std::byte* out) const {
    visit_format(source_format_, [&]<class Element>(std::type_identity<Element>) {
      constexpr size_t kBytes = sizeof(Element);
      if (transposed_) {
        for (int64_t column = 0; column < columns_; ++column) {
          for (int64_t row = 0; row < rows; ++row) {
            std::memcpy(out + (row * columns_ + column) * kBytes, source_ + (column * rows_ + first + row) * kBytes,
                        kBytes);
          }
        }
      } else {
        for (int64_t row = 0; row < rows; ++row) {
          std::memcpy(out + row * columns_ * kBytes, source_ + source_row(first + row) * columns_ * kBytes,
                      columns_ * kBytes);
        }
      }
    });
  }

  std::string source_name_;
  const std::byte* source_;
  std::byte* target_ = nullptr;
  Format source_format_{}, format_{};
  int64_t rows_ = 0, columns_ = 0;
  int64_t paired_rows_ = 0;  // the head size, if each head's halves are interleaved
  bool is_vector_;
  bool transposed_ = false;
};

template <class Action>
void naming_tensor(const std::string& name, const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    throw Error(fmt::format("tensor {:?}: {}", name, error.what()));
  }
}

void convert_in_parallel(const std::vector<Conversion>& conversions) {
  std::vector<std::pair<const Conversion*, int64_t>> bands;
  for (const Conversion& conversion : conversions) {
    for (int64_t row = 0; row < conversion.rows(); row += kBandRows) bands.emplace_back(&conversion, row);
  }
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < bands.size(); i = next++) {
      const Conversion& conversion = *bands[i].first;
      naming_tensor(conversion.source_name(), [&] { conversion.convert_band(bands[i].second); });
    }
  };
  std::vector<std::future<void>> workers(std::clamp(std::thread::hardware_concurrency(), 1U, 16U));
  for (auto& worker : workers) worker = std::async(work);
  for (auto& worker : workers) worker.get();
}

// Some tied models save the output matrix as well. It is left out if it really is a copy.
bool repeats_embedding(const SafeTensors& tensors, const SafeTensor& output, const SourceLayout& layout) {
  return std::ranges::any_of(tensors, [&](const auto& entry) {
    const SafeTensor& other = entry.second;
    return other.shape == output.shape && other.type == output.type && &other != &output &&
           gguf_name(entry.first, layout).name == "token_embd.weight" && std::ranges::equal(other.data, output.data);
  });
}

StoredTensor store(std::span<const float> values, Buffers& buffers) {
  auto* data = buffers.emplace_back(std::make_unique<std::byte[]>(values.size_bytes())).get();
  std::memcpy(data, values.data(), values.size_bytes());
  return {F32::kFormat, {std::ssize(values)}, {data, values.size_bytes()}};
}

}  // namespace

ModelFile convert_weights(const SafeTensors& tensors, const SourceConfig& config) {
  const auto buffers = std::make_shared<Buffers>();
  ModelFile model{.metadata = config.metadata, .storage = buffers};
  std::vector<Conversion> conversions;
  for (const auto& entry : tensors) {
    naming_tensor(entry.first, [&] {
      const auto& [name, source] = entry;
      const GgufName target = gguf_name(name, *config.layout);
      if (target.rearrangement == kDrop) return;
      if (target.name == "output.weight" && config.tied_embeddings &&
          repeats_embedding(tensors, source, *config.layout))
        return;
      Conversion& conversion = conversions.emplace_back(name, source, target, config);
      if (!model.tensors.emplace(target.name, conversion.allocate(*buffers)).second) throw Error("it appears twice");
    });
  }
  if (!config.tied_embeddings && !model.tensors.contains("output.weight")) {
    throw Error("tensor lm_head.weight is missing, and config.json doesn't set tie_word_embeddings");
  }
  if (!config.rope_factors.empty()) model.tensors.emplace("rope_freqs.weight", store(config.rope_factors, *buffers));
  convert_in_parallel(conversions);
  return model;
}

}  // namespace quern
