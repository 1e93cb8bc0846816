#include "selftest/plans/trial.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <stdexcept>

#include "selftest/plans/tolerance.h"

namespace quern::test {
namespace {

constexpr size_t kGuardFloats = 64;
constexpr float kGuard = -12345;
// A row's errors are normal, but where a few keys compete for its attention their deviation is up to twice the usual.
constexpr double kMeanDeviationsAllowed = 2;
constexpr double kDeviationsAllowed = 4.5 * kMeanDeviationsAllowed;
// From this many logits on, their root mean square error is steady enough to judge.
constexpr size_t kManyLogits = 100;
// From this length on, CUDA takes a prompt through other kernels.
constexpr int kLongPrompt = 65;

size_t pages_for(size_t tokens) { return (tokens + kPageTokens - 1) / kPageTokens; }

std::vector<float> reference_logits(const Plan& plan, std::span<const Token> tokens) {
  std::vector<int32_t> pages(pages_for(tokens.size()));
  std::iota(pages.begin(), pages.end(), 0);
  std::vector<float> logits(tokens.size() * plan.vocabulary());
  SequenceStep step{.tokens = tokens, .pages = pages, .logits = logits};
  compile(plan, {.kv_pages = static_cast<int>(pages.size())}, {DeviceKind::kReference})->step({&step, 1});
  return logits;
}

// A row of a few logits can be small by chance, but its errors are still those of logits near 1.
double scale_of(std::span<const float> row) {
  const double squares = std::inner_product(row.begin(), row.end(), row.begin(), 0.0);
  return std::max(1.0, std::sqrt(squares / static_cast<double>(row.size())));
}

bool is_guard(std::span<const float> floats) {
  return std::all_of(floats.begin(), floats.end(), [](float value) { return value == kGuard; });
}

}  // namespace

Trial::Trial(Plan plan, Device device, const ExecutorOptions& options)
    : plan_(std::move(plan)),
      executor_(compile(plan_, options, device)),
      noise_(rounding_noise(plan_, device, options.cache_type)),
      has_long_prompt_kernels_(device.kind == DeviceKind::kCuda),
      free_pages_(options.kv_pages) {
  std::iota(free_pages_.begin(), free_pages_.end(), 0);
  std::shuffle(free_pages_.begin(), free_pages_.end(), random_);
}

Sequence Trial::sequence(std::vector<Token> tokens) {
  Sequence sequence{.tokens = std::move(tokens)};
  if (free_pages_.size() < pages_for(sequence.tokens.size())) throw std::logic_error("the trial needs more pages");
  for (; sequence.pages.size() < pages_for(sequence.tokens.size()); free_pages_.pop_back()) {
    sequence.pages.push_back(free_pages_.back());
  }
  sequence.expected = reference_logits(plan_, sequence.tokens);
  return sequence;
}

Sequence Trial::random_sequence(int length) {
  std::vector<Token> tokens(length);
  for (Token& token : tokens) token = static_cast<Token>(random_() % plan_.vocabulary());
  tokens.back() = plan_.vocabulary() - 1;  // the row that is followed by NaN bytes
  return sequence(std::move(tokens));
}

void Trial::release(const Sequence& sequence) {
  free_pages_.insert(free_pages_.end(), sequence.pages.begin(), sequence.pages.end());
}

std::vector<Trial::Logits> Trial::step(const std::vector<Feed>& feeds) {
  std::vector<Logits> guarded(feeds.size());
  std::vector<SequenceStep> batch;
  int total_tokens = 0;
  for (size_t i = 0; i < feeds.size(); ++i) {
    const auto [sequence, tokens, rows] = feeds[i];
    const size_t floats = static_cast<size_t>(rows == Feed::kAllRows ? tokens : rows) * plan_.vocabulary();
    guarded[i].assign(floats + 2 * kGuardFloats, kGuard);
    batch.push_back({.tokens = std::span(sequence->tokens).subspan(sequence->position, tokens),
                     .position = sequence->position,
                     .pages = std::span(sequence->pages).first(pages_for(sequence->position + tokens)),
                     .logits = std::span(guarded[i]).subspan(kGuardFloats, floats)});
    sequence->position += tokens;
    total_tokens += tokens;
  }
  if (total_tokens > max_step_tokens()) throw std::logic_error("the step is too large for the device");
  executor_->step(batch);

  std::vector<Logits> results;
  for (size_t i = 0; i < feeds.size(); ++i) {
    SCOPED_TRACE(
        fmt::format("sequence {} of {}: {} tokens after {}", i + 1, feeds.size(), feeds[i].tokens, batch[i].position));
    const std::span buffer(guarded[i]);
    EXPECT_TRUE(is_guard(buffer.first(kGuardFloats)) && is_guard(buffer.last(kGuardFloats)))
        << "the step wrote outside its logits";
    if (!feeds[i].sequence->expected.empty()) compare(batch[i].logits, *feeds[i].sequence);
    results.emplace_back(batch[i].logits.begin(), batch[i].logits.end());
  }
  return results;
}

void Trial::feed(Sequence& sequence, int tokens) {
  for (; tokens > 0; tokens -= max_step_tokens()) step({{&sequence, std::min(tokens, max_step_tokens())}});
}

void Trial::run(const std::vector<int>& pieces) {
  run_one(pieces);
  const bool has_positions = !plan_.position_embedding || plan_.position_embedding->rows >= kLongPrompt;
  if (has_long_prompt_kernels_ && std::ranges::max(pieces) < kLongPrompt && has_positions) run_one({kLongPrompt});
}

void Trial::run_one(const std::vector<int>& pieces) {
  Sequence sequence = random_sequence(std::reduce(pieces.begin(), pieces.end()));
  for (const int tokens : pieces) feed(sequence, tokens);
  release(sequence);
}

// `actual` holds the last rows up to the sequence's position.
void Trial::compare(std::span<const float> actual, const Sequence& sequence) const {
  const size_t vocabulary = plan_.vocabulary();
  const size_t start = sequence.position * vocabulary - actual.size();
  const auto expected = std::span(sequence.expected).subspan(start, actual.size());
  const auto place = [&](size_t i) {
    return fmt::format("position {}, logit {}: {} for {}", (start + i) / vocabulary, i % vocabulary, actual[i],
                       expected[i]);
  };

  std::vector<double> errors;  // in deviations
  for (size_t row = 0; row < actual.size(); row += vocabulary) {
    const double deviation = noise_ * scale_of(expected.subspan(row, vocabulary));
    for (size_t i = row; i < row + vocabulary; ++i) {
      const double error = std::abs(actual[i] - expected[i]) / deviation;
      errors.push_back(std::isnan(error) ? INFINITY : error);
    }
  }
  if (errors.empty()) return;

  const auto is_wrong = [](double error) { return error > kDeviationsAllowed; };
  const auto worst = std::max_element(errors.begin(), errors.end());
  const double rms = std::sqrt(std::inner_product(errors.begin(), errors.end(), errors.begin(), 0.0) /
                               static_cast<double>(errors.size()));
  if (!is_wrong(*worst) && (errors.size() < kManyLogits || rms <= kMeanDeviationsAllowed)) return;
  std::string message =
      fmt::format("in deviations of {:.2g}, the rms error is {:.3g} (limit {}) and the worst {:.3g} (limit {}), at {}",
                  noise_, rms, kMeanDeviationsAllowed, *worst, kDeviationsAllowed, place(worst - errors.begin()));
  if (is_wrong(*worst)) {
    message +=
        fmt::format("\n{} of {} logits are wrong, from {} to {}", std::count_if(errors.begin(), errors.end(), is_wrong),
                    errors.size(), place(std::find_if(errors.begin(), errors.end(), is_wrong) - errors.begin()),
                    place(errors.rend() - 1 - std::find_if(errors.rbegin(), errors.rend(), is_wrong)));
  }
  ADD_FAILURE() << message;
}

}  // namespace quern::test
