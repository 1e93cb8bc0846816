#include "backends/reference/reference_executor.h"

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "backends/expert_matrices.h"
#include "backends/host_sampler.h"
#include "backends/reference/operations.h"

namespace quern::reference {
namespace {

// One vector for each token of a sequence's step.
using Rows = std::vector<Vector>;

Rows normalized(const Norm& norm, Rows rows) {
  for (Vector& row : rows) normalize(norm, row);
  return rows;
}

void add_rows(Rows& sums, const Rows& terms) {
  for (size_t i = 0; i < sums.size(); ++i) add(sums[i], terms[i]);
}

std::span<double> head_of(Vector& row, int head, const AttentionStep& step) {
  return std::span(row).subspan(static_cast<size_t>(head) * step.head_size, step.head_size);
}

// Finishes queries or keys whose first row is at `position`.
Rows positioned(Rows rows, const std::optional<Norm>& norm, const AttentionStep& step, int position) {
  for (Vector& row : rows) {
    for (int head = 0; head < std::ssize(row) / step.head_size; ++head) {
      if (norm) normalize(*norm, head_of(row, head, step));
      rotate(step.rope, position, head_of(row, head, step));
    }
    ++position;
  }
  return rows;
}

class ReferenceExecutor final : public Executor {
 public:
  explicit ReferenceExecutor(Plan plan) : plan_(std::move(plan)) {}

  [[nodiscard]] int max_step_tokens() const override { return 512; }

  void step(std::span<SequenceStep> batch) override {
    for (SequenceStep& sequence : batch) {
      Rows stream = embed(sequence);
      for (const Step& step : plan_.steps) {
        add_rows(stream, std::visit([&](const auto& kind) { return this->run(kind, stream, sequence); }, step));
      }
      write_results(stream, sequence);
    }
  }

 private:
  struct CacheSlot {
    Vector keys, values;
  };
  using Page = std::array<CacheSlot, kPageTokens>;

  CacheSlot& slot(const AttentionStep& step, const SequenceStep& sequence, int position) {
    return pages_[{&step, sequence.pages[position / kPageTokens]}][position % kPageTokens];
  }

  [[nodiscard]] Rows embed(const SequenceStep& sequence) const {
    Rows stream;
    int position = sequence.position;
    for (const Token token : sequence.tokens) {
      stream.push_back(matrix_row(plan_.token_embedding, token));
      if (plan_.position_embedding) add(stream.back(), matrix_row(*plan_.position_embedding, position++));
    }
    return stream;
  }

  // Each kind of step gives what it adds to the stream.
  Rows run(const AttentionStep& step, const Rows& stream, const SequenceStep& sequence) {
    const Rows inputs = normalized(step.norm, stream);
    Rows queries = positioned(project(step.query, inputs), step.query_norm, step, sequence.position);
    const Rows keys = positioned(project(step.key, inputs), step.key_norm, step, sequence.position);
    const Rows values = project(step.value, inputs);
    const int count = static_cast<int>(stream.size());
    for (int i = 0; i < count; ++i) slot(step, sequence, sequence.position + i) = {keys[i], values[i]};

    Rows attended(count);
    for (int head = 0; head < step.heads; ++head) {
      const int kv_head = head / (step.heads / step.kv_heads);
      std::vector<KeyValue> visible;
      for (int position = 0; position < sequence.position + count; ++position) {
        CacheSlot& cached = slot(step, sequence, position);
        visible.push_back({head_of(cached.keys, kv_head, step), head_of(cached.values, kv_head, step)});
        if (const int i = position - sequence.position; i >= 0) {
          const Vector mean = attend(head_of(queries[i], head, step), visible, step.score_scale);
          attended[i].insert(attended[i].end(), mean.begin(), mean.end());
        }
      }
    }
    return project(step.output, attended);
  }

  static Rows run(const FeedForwardStep& step, const Rows& stream, const SequenceStep& /*sequence*/) {
    const Rows inputs = normalized(step.norm, stream);
    Rows hidden = project(step.up, inputs);
    const Rows gates = step.gate ? project(*step.gate, inputs) : Rows{};
    for (size_t i = 0; i < hidden.size(); ++i) {
      for (size_t j = 0; j < hidden[i].size(); ++j) {
        double& up = hidden[i][j];
        up = step.gate ? activate(step.activation, gates[i][j]) * up : activate(step.activation, up);
      }
    }
    return project(step.down, hidden);
  }

  static Rows run(const ExpertStep& step, const Rows& stream, const SequenceStep& sequence) {
    struct Users {
      std::vector<size_t> tokens;
      Vector weights;
      Rows stream;
    };
    std::map<int64_t, Users> users;  // of each expert
    const Rows scores = project(step.router, normalized(step.norm, stream));
    for (size_t token = 0; token < stream.size(); ++token) {
      const std::vector<int64_t> picked = highest_indexes(scores[token], step.used);
      Vector weights(picked.size());
      for (size_t i = 0; i < picked.size(); ++i) weights[i] = scores[token][picked[i]];
      softmax(weights);
      for (size_t i = 0; i < picked.size(); ++i) {
        users[picked[i]].tokens.push_back(token);
        users[picked[i]].weights.push_back(weights[i]);
        users[picked[i]].stream.push_back(stream[token]);
      }
    }

    Rows sums(stream.size(), Vector(step.norm.gain.size()));
    for (const auto& [expert, its] : users) {
      const auto [gate, up, down] = expert_matrices(step, static_cast<int>(expert));
      const Rows outputs =
          run(FeedForwardStep{step.norm, Projection{gate}, {up}, {down}, step.activation}, its.stream, sequence);
      for (size_t i = 0; i < outputs.size(); ++i) {
        for (size_t j = 0; j < outputs[i].size(); ++j) sums[its.tokens[i]][j] += its.weights[i] * outputs[i][j];
      }
    }
    return sums;
  }

  void write_results(const Rows& stream, SequenceStep& sequence) const {
    const int64_t wanted = std::ssize(sequence.logits) / plan_.vocabulary();
    const int64_t needed = std::max<int64_t>(wanted, sequence.draw ? 1 : 0);
    const Rows logits = project(plan_.output, normalized(plan_.output_norm, Rows(stream.end() - needed, stream.end())));
    auto out = sequence.logits.begin();
    for (const Vector& row : std::span(logits).last(wanted)) out = std::copy(row.begin(), row.end(), out);
    if (sequence.draw) {
      std::vector<float> last(logits.back().begin(), logits.back().end());
      sequence.drawn = draw_on_host(last, *sequence.draw);
    }
  }

  Plan plan_;
  std::map<std::pair<const AttentionStep*, int32_t>, Page> pages_;  // each is made at its first use
};

}  // namespace

std::unique_ptr<Executor> compile(const Plan& plan, const ExecutorOptions& /*options*/) {
  return std::make_unique<ReferenceExecutor>(plan);
}

}  // namespace quern::reference
