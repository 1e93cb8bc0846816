// A step is one command buffer: a pass for the sequences with few tokens, one for those with many, and the logits.
#include <algorithm>
#include <array>
#include <cstring>

#include "backends/host_sampler.h"
#include "backends/metal/backend.h"
#include "backends/metal/layers.h"

namespace quern::metal {
namespace {

constexpr int kMaxStepTokens = 512;
constexpr std::array kForms = {Form::kVectors, Form::kMatrices};

// An embedding stays in the model's file. The blocks of a step's rows go to the GPU, which dequantizes them.
class Embedding {
 public:
  explicit Embedding(const Matrix& table) : table_(table) {}

  void encode(Encoder& encoder, std::span<const int32_t> ids, Rows out) {
    const size_t row_bytes = table_.row_bytes();
    std::byte* blocks = staged_.reserve(encoder.gpu(), static_cast<int64_t>(ids.size() * row_bytes));
    for (size_t i = 0; i < ids.size(); ++i) std::memcpy(blocks + i * row_bytes, table_.row(ids[i]), row_bytes);
    dequantize(encoder, {blocks, table_.format, out.tensor().shape}, std::nullopt, out.tensor());
  }

 private:
  Matrix table_;
  Scratch staged_;
};

// Where a batch's tokens lie in the stream: those of each form together.
struct Order {
  explicit Order(std::span<const SequenceStep> batch) : first_tokens(batch.size()) {
    for (const Form form : kForms) {
      for (size_t i = 0; i < batch.size(); ++i) {
        if (form_for(std::ssize(batch[i].tokens)) != form) continue;
        first_tokens[i] = std::ssize(tokens);
        for (int position = batch[i].position; const Token token : batch[i].tokens) {
          tokens.push_back(token);
          positions.push_back(position++);
          sequences.push_back(&batch[i]);
        }
      }
      if (form == Form::kVectors) few_tokens = std::ssize(tokens);
    }
  }

  std::vector<int64_t> first_tokens;  // of each sequence
  // The next three have an element for each token.
  std::vector<int32_t> tokens, positions;
  std::vector<const SequenceStep*> sequences;
  int64_t few_tokens = 0;
};

class MetalExecutor final : public Executor {
 public:
  MetalExecutor(const Plan& plan, const ExecutorOptions& options, Gpu& gpu)
      : gpu_(gpu),
        storage_(plan.storage),
        width_(plan.width()),
        tokens_(plan.token_embedding),
        output_norm_(gpu, plan.output_norm),
        output_(gpu, plan.output),
        space_(gpu) {
    if (plan.position_embedding) positions_.emplace(*plan.position_embedding);
    layers_.reserve(plan.steps.size());
    for (const Step& step : plan.steps) layers_.push_back(load_layer(gpu, step, options));
  }

  [[nodiscard]] int max_step_tokens() const override { return kMaxStepTokens; }

  void step(std::span<SequenceStep> batch) override {
    space_.encoder.clear();  // of a step that ran out of memory
    const Order order(batch);
    const Rows stream = embed(order);
    for (const Pass& pass : passes(order, stream)) {
      for (const Layer& layer : layers_) std::visit([&](const auto& kind) { kind.encode(space_, pass); }, layer);
    }
    const std::vector<std::span<float>> logits = encode_logits(batch, order, stream);
    space_.encoder.submit();
    space_.encoder.wait();

    for (size_t i = 0; i < batch.size(); ++i) {
      SequenceStep& sequence = batch[i];
      std::ranges::copy(logits[i].last(sequence.logits.size()), sequence.logits.begin());
      if (sequence.draw) sequence.drawn = draw_on_host(logits[i].last(output_.rows()), *sequence.draw);
    }
  }

 private:
  int32_t* upload(Scratch& memory, std::span<const int32_t> numbers) {
    auto* data = memory.reserve<int32_t>(gpu_, std::ssize(numbers));
    std::ranges::copy(numbers, data);
    return data;
  }

  Rows embed(const Order& order) {
    const Rows stream = space_.rows(stream_, std::ssize(order.tokens), width_);
    tokens_.encode(space_.encoder, order.tokens, stream);
    if (!positions_) return stream;
    const Rows terms = space_.rows(space_.normed, stream.count, width_);
    positions_->encode(space_.encoder, order.positions, terms);
    encode(space_.encoder, {Arithmetic::kAdd, stream.tensor(), terms.tensor(), 1, stream.tensor()});
    return stream;
  }

  // For attention, each token of the first pass is a sequence of its own, so that one dispatch takes them all.
  std::vector<Pass> passes(const Order& order, Rows stream) {
    const int64_t few = order.few_tokens;
    size_t widest = 0;
    for (int64_t i = 0; i < few; ++i) widest = std::max(widest, order.sequences[i]->pages.size());
    std::vector<int32_t> tables(few * widest, -1);
    for (int64_t i = 0; i < few; ++i) std::ranges::copy(order.sequences[i]->pages, &tables[i * widest]);
    for (int64_t i = few; i < stream.count; i += std::ssize(order.sequences[i]->tokens)) {
      tables.insert(tables.end(), order.sequences[i]->pages.begin(), order.sequences[i]->pages.end());
    }

    int32_t* const positions = upload(position_numbers_, order.positions);
    int32_t* table = upload(page_tables_, tables);
    const auto numbers = [](int32_t* data, int64_t rows, int64_t columns) {
      return dense(data, DataType::kI32, {1, 1, rows, columns});
    };
    const auto next_sequences = [&](int64_t first_token, int64_t count, size_t pages) {
      const Sequences sequences{numbers(table, count, static_cast<int64_t>(pages)),
                                numbers(positions + first_token, 1, count)};
      table += count * pages;
      return sequences;
    };
    std::vector<Pass> passes;
    const auto add_pass = [&](Form form, int64_t first, int64_t count) {
      passes.push_back({form, stream.part(first, count), numbers(positions + first, 1, count)});
    };
    if (few > 0) {
      add_pass(Form::kVectors, 0, few);
      passes.back().runs.push_back({0, 1, next_sequences(0, few, widest)});
    }
    if (few < stream.count) add_pass(Form::kMatrices, few, stream.count - few);
    for (int64_t i = few; i < stream.count; i += passes.back().runs.back().tokens) {
      const SequenceStep& sequence = *order.sequences[i];
      passes.back().runs.push_back({i - few, std::ssize(sequence.tokens), next_sequences(i, 1, sequence.pages.size())});
    }
    return passes;
  }

  // Gives where each sequence's rows will be. Here the number of those decides its form.
  std::vector<std::span<float>> encode_logits(std::span<const SequenceStep> batch, const Order& order, Rows stream) {
    const int64_t vocabulary = output_.rows();
    const auto rows_of = [&](const SequenceStep& sequence) {
      return std::max<int64_t>(std::ssize(sequence.logits) / vocabulary, sequence.draw ? 1 : 0);
    };
    int64_t count = 0;
    for (const SequenceStep& sequence : batch) count += rows_of(sequence);
    std::vector<std::span<float>> places(batch.size());
    if (count == 0) return places;

    const Rows logits = space_.rows(logits_, count, vocabulary);
    std::vector<int32_t> picked;
    int64_t few = 0;
    for (const Form form : kForms) {
      for (size_t i = 0; i < batch.size(); ++i) {
        const int64_t rows = rows_of(batch[i]), end = order.first_tokens[i] + std::ssize(batch[i].tokens);
        if (form_for(rows) != form) continue;
        places[i] = std::span(logits.data + picked.size() * vocabulary, rows * vocabulary);
        for (int64_t row = end - rows; row < end; ++row) picked.push_back(static_cast<int32_t>(row));
      }
      if (form == Form::kVectors) few = std::ssize(picked);
    }

    Encoder& encoder = space_.encoder;
    const Rows last = space_.rows(space_.ups, count, width_);
    dequantize(encoder, {stream.data, F32::kFormat, stream.tensor().shape},
               dense(upload(picked_, picked), DataType::kI32, {1, 1, 1, count}), last.tensor());
    const Rows normed = output_norm_.normed(space_, last);
    output_.encode(encoder, Form::kVectors, normed.part(0, few), logits.part(0, few).tensor());
    output_.encode(encoder, Form::kMatrices, normed.part(few, count - few), logits.part(few, count - few).tensor());
    return places;
  }

  Gpu& gpu_;
  std::shared_ptr<const void> storage_;  // of the embeddings
  int64_t width_;
  Embedding tokens_;
  std::optional<Embedding> positions_;
  std::vector<Layer> layers_;
  NormLayer output_norm_;
  LinearLayer output_;
  Workspace space_;
  Scratch stream_, logits_, position_numbers_, page_tables_, picked_;
};

}  // namespace

std::unique_ptr<Executor> compile(const Plan& plan, const ExecutorOptions& options, Gpu& gpu) {
  return std::make_unique<MetalExecutor>(plan, options, gpu);
}

}  // namespace quern::metal
