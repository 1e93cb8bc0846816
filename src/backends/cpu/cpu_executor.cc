#include "backends/cpu/cpu_executor.h"

#include <algorithm>
#include <functional>

#include "backends/cpu/experts.h"
#include "backends/cpu/projector.h"
#include "backends/cpu/step_attention.h"
#include "backends/cpu/thread_count.h"
#include "backends/host_sampler.h"

namespace quern::cpu {
namespace {

// A sixteenth is left for scratch, and for the pages of the file that are being read.
size_t room_for_weights(size_t memory, const KvCache& cache) {
  return memory - std::min(memory, memory / 16 + cache.bytes());
}

class CpuExecutor final : public Executor {
 public:
  CpuExecutor(const Plan& plan, const ExecutorOptions& options, Target target, size_t memory)
      : plan_(plan),
        pool_(options.threads > 0 ? options.threads : default_thread_count()),
        cache_(plan_, options.kv_pages, options.cache_type, target, pool_),
        weights_(plan_, kernels_for(target), room_for_weights(memory, cache_), pool_),
        projector_(weights_, target, pool_),
        experts_(plan_, weights_, projector_, target, pool_),
        attention_(cache_, target, pool_) {
    if (weights_.all_have_places()) plan_.storage.reset();
    for (const Step& step : plan_.steps) {
      if (const auto* attention = std::get_if<AttentionStep>(&step)) last_attention_ = attention;
    }
  }

  [[nodiscard]] int max_step_tokens() const override { return kMaxProductTokens; }

  void step(std::span<SequenceStep> batch) override {
    embed(batch);
    for (const Step& step : plan_.steps) std::visit([&](const auto& kind) { run(kind); }, step);
    keep_answered(stream_);
    answer(batch);
  }

 private:
  void embed(std::span<const SequenceStep> batch) {
    tokens_.clear();
    for (const SequenceStep& sequence : batch) {
      for (int i = 0; i < std::ssize(sequence.tokens); ++i) tokens_.push_back({&sequence, sequence.position + i});
    }
    stream_ = stream_buffer_.resize(tokens_.size(), plan_.width());
    const Rows positions = wide_buffer_.resize(tokens_.size(), plan_.width());
    pool_.for_each(std::ssize(tokens_), [&](int64_t token, int /*thread*/) {
      const auto [sequence, position] = tokens_[token];
      float* row = stream_[token];
      weights_[plan_.token_embedding].read_row(sequence->tokens[position - sequence->position], row);
      if (!plan_.position_embedding) return;
      weights_[*plan_.position_embedding].read_row(position, positions[token]);
      std::transform(row, row + plan_.width(), positions[token], row, std::plus());
    });
  }

  void run(const AttentionStep& step) {
    std::vector<float*>& queries = wide_buffer_.resize(tokens_.size(), step.query.weights.rows);
    const Rows keys = key_buffer_.resize(tokens_.size(), step.key.weights.rows);
    const Rows values = value_buffer_.resize(tokens_.size(), step.value.weights.rows);
    projector_.project({stream_, &step.norm}, {{step.query, queries}, {step.key, keys}, {step.value, values}});
    cache_.append(step, tokens_, queries, keys, values);
    // From here on, a token matters only for its own logits.
    if (&step == last_attention_) keep_answered(stream_, queries);
    attention_.attend(step, tokens_, queries);
    projector_.project({queries}, {{step.output, stream_, true}});
  }

  void run(const FeedForwardStep& step) {
    const Rows hidden = wide_buffer_.resize(tokens_.size(), step.up.weights.rows);
    projector_.expand(stream_, step, hidden);
    projector_.project({hidden}, {{step.down, stream_, true}});
  }

  void run(const ExpertStep& step) { experts_.run(step, stream_); }

  [[nodiscard]] int logit_rows(const SequenceStep& sequence) const {
    return static_cast<int>(sequence.logits.size() / plan_.vocabulary());
  }

  // How many of a sequence's last tokens need logits.
  [[nodiscard]] int answered_tokens(const SequenceStep& sequence) const {
    return std::max(logit_rows(sequence), sequence.draw ? 1 : 0);
  }

  // Drops the tokens that need no logits, and their rows.
  void keep_answered(auto&... rows) {
    size_t kept = 0;
    for (size_t token = 0; token < tokens_.size(); ++token) {
      const auto [sequence, position] = tokens_[token];
      if (sequence->position + std::ssize(sequence->tokens) - position > answered_tokens(*sequence)) continue;
      ((rows[kept] = rows[token]), ...);
      tokens_[kept++] = tokens_[token];
    }
    (rows.resize(kept), ...);
    tokens_.resize(kept);
  }

  void answer(std::span<SequenceStep> batch) {
    const size_t vocabulary = plan_.vocabulary();
    // A draw overwrites its logits, so it has a row of its own.
    const Rows drawn_from = wide_buffer_.resize(batch.size(), vocabulary);
    std::vector<float*> logits;
    for (size_t index = 0; index < batch.size(); ++index) {
      const SequenceStep& sequence = batch[index];
      for (int row = 0; row < answered_tokens(sequence); ++row) {
        logits.push_back(sequence.logits.empty() ? drawn_from[index] : &sequence.logits[row * vocabulary]);
      }
    }
    projector_.project({stream_, &plan_.output_norm}, {{plan_.output, logits}});
    pool_.for_each(std::ssize(batch), [&](int64_t index, int /*thread*/) {
      SequenceStep& sequence = batch[index];
      if (!sequence.draw) return;
      if (!sequence.logits.empty()) std::ranges::copy(sequence.logits.last(vocabulary), drawn_from[index]);
      sequence.drawn = draw_on_host({drawn_from[index], vocabulary}, *sequence.draw);
    });
  }

  Plan plan_;  // its matrices only name those of weights_
  const AttentionStep* last_attention_ = nullptr;
  ThreadPool pool_;
  KvCache cache_;
  Weights weights_;
  Projector projector_;
  Experts experts_;
  StepAttention attention_;

  // The tokens still in the step, and their rows of the residual stream.
  std::vector<TokenPlace> tokens_;
  std::vector<float*> stream_;
  RowBuffer stream_buffer_, wide_buffer_, key_buffer_, value_buffer_;
};

}  // namespace

std::unique_ptr<Executor> compile(const Plan& plan, const ExecutorOptions& options, Target target, size_t memory) {
  return std::make_unique<CpuExecutor>(plan, options, target, memory);
}

}  // namespace quern::cpu
