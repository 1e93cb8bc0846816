#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "cli/commands.h"
#include "cli/progress_bar.h"
#include "cli/read_text.h"
#include "cli/start_session.h"
#include "engine/sequence.h"
#include "quern/error.h"

namespace quern::cli {
namespace {

constexpr int kDefaultWindow = 512;

// The softmax of a row of logits.
class Distribution {
 public:
  void assign(std::span<const float> logits) {
    logits_ = logits;
    likeliest_ = static_cast<Token>(std::ranges::max_element(logits) - logits.begin());
    masses_.resize(logits.size());
    total_ = 0;
    for (size_t i = 0; i < logits.size(); ++i) {
      masses_[i] = std::exp(logits[i] - logits[likeliest_]);
      total_ += masses_[i];
    }
    log_normalizer_ = logits[likeliest_] + std::log(total_);
  }

  [[nodiscard]] Token likeliest() const { return likeliest_; }
  [[nodiscard]] double log_probability(size_t token) const { return logits_[token] - log_normalizer_; }

  // KL(this || other), in nats.
  [[nodiscard]] double divergence(const Distribution& other) const {
    double sum = 0;
    for (size_t i = 0; i < masses_.size(); ++i) sum += masses_[i] * (log_probability(i) - other.log_probability(i));
    return sum / total_;
  }

 private:
  std::span<const float> logits_;
  std::vector<float> masses_;  // relative to the likeliest token's
  double total_ = 0;
  double log_normalizer_ = 0;
  Token likeliest_ = 0;
};

// Sums, over the tokens of a text, how well a model predicts them and how far it is from a trusted one.
class Scorer {
 public:
  Scorer(Session session, std::optional<Session> trusted, int vocabulary)
      : session_(std::move(session)), trusted_(std::move(trusted)), vocabulary_(vocabulary) {}

  // Scores each token after the first, from an empty cache.
  void add_window(std::span<const Token> window) {
    session_.clear();
    if (trusted_) trusted_->clear();
    size_t position = 0;
    session_.logits(window.first(window.size() - 1), [&](std::span<const float> rows) {
      const auto score_rows = [&](std::span<const float> trusted_rows) {
        for (size_t i = 0, count = (trusted_ ? trusted_rows : rows).size() / vocabulary_; i < count; ++i) {
          score(window[++position], take_row(rows), take_row(trusted_rows));
        }
      };
      if (!trusted_) return score_rows({});
      trusted_->logits(window.subspan(position, rows.size() / vocabulary_), score_rows);
    });
  }

  [[nodiscard]] std::string report() const {
    const auto mean = [&](double sum) { return sum / static_cast<double>(scored_); };
    std::string text =
        fmt::format("tokens              {}\nperplexity          {:.4f}\n", scored_, std::exp(mean(loss_)));
    if (!trusted_) return text;
    return text + fmt::format("against_perplexity  {:.4f}\nkl_divergence       {:.6g}\nsame_top_token      {:.4f}\n",
                              std::exp(mean(trusted_loss_)), mean(divergence_), mean(same_top_));
  }

 private:
  std::span<const float> take_row(std::span<const float>& rows) const {
    const std::span<const float> row = rows.first(std::min(rows.size(), vocabulary_));
    rows = rows.subspan(row.size());
    return row;
  }

  void score(Token token, std::span<const float> row, std::span<const float> trusted_row) {
    ++scored_;
    predicted_.assign(row);
    loss_ -= predicted_.log_probability(token);
    if (trusted_row.empty()) return;
    truth_.assign(trusted_row);
    trusted_loss_ -= truth_.log_probability(token);
    divergence_ += truth_.divergence(predicted_);
    same_top_ += truth_.likeliest() == predicted_.likeliest() ? 1 : 0;
  }

  Session session_;
  std::optional<Session> trusted_;
  size_t vocabulary_;
  Distribution predicted_, truth_;
  size_t scored_ = 0;
  double loss_ = 0, trusted_loss_ = 0, divergence_ = 0, same_top_ = 0;
};

std::optional<Session> start_trusted(const PerplexityArguments& arguments, int vocabulary, std::string_view text,
                                     const std::vector<Token>& tokens, int context) {
  if (!arguments.against) return std::nullopt;
  const Model model(*arguments.against, download_bar());
  if (model.vocabulary() != vocabulary) {
    throw Error(fmt::format("the models' vocabularies differ: {} and {} tokens", vocabulary, model.vocabulary()));
  }
  if (model.tokenizer().encode(text, {.add_bos = false}) != tokens)
    throw Error("the models tokenize the text differently");
  ModelArguments placement = arguments.model;
  placement.device = arguments.against_device.value_or(placement.device);
  return start_session(model, placement, {.context = context});
}

}  // namespace

void perplexity(const PerplexityArguments& arguments) {
  const std::string text = read_text(arguments.file);
  const Model model(arguments.model.source, download_bar());
  const Tokenizer tokenizer = model.tokenizer();
  const std::vector<Token> tokens = tokenizer.encode(text, {.add_bos = false});
  const std::vector<Token> start = tokenizer.encode("");  // BOS, if the model expects it
  const size_t total = start.size() + tokens.size();
  if (total < 2) throw Error(fmt::format("the text has {} tokens, too few to predict one", tokens.size()));
  check_tokens(tokens, model.vocabulary());

  const int limit = arguments.context.value_or(std::clamp(model.trained_context(), 2, kDefaultWindow));
  const auto context = static_cast<int>(std::min<size_t>(limit, total));
  std::optional<Session> trusted = start_trusted(arguments, model.vocabulary(), text, tokens, context);
  Scorer scorer(start_session(model, arguments.model, {.context = context}), std::move(trusted), model.vocabulary());
  ProgressBar bar;
  for (std::span<const Token> rest = tokens; !rest.empty();) {
    const size_t count = std::min(rest.size(), context - start.size());
    std::vector<Token> window = start;
    window.insert(window.end(), rest.begin(), rest.begin() + count);
    scorer.add_window(window);
    rest = rest.subspan(count);
    bar.show(fmt::format("of {} tokens", tokens.size()), tokens.size() - rest.size(), tokens.size());
  }
  print(scorer.report());
}

}  // namespace quern::cli
