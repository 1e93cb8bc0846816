// Whole models, which stream text.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <random>

#include "bindings.h"
#include "chat.h"
#include "engine/sequence.h"
#include "quern/error.h"
#include "quern/session.h"

namespace quern::python {
namespace {

using namespace nb::literals;

// A model on its device. It holds one text, which has a number so that a stream can tell if it has been replaced.
class Runner {
 public:
  Runner(const std::string& source, const SessionOptions& options, const std::optional<std::string>& template_source)
      : model_(source, check_signals_on_progress), session_(model_, options) {
    if (template_source) chat_template_.emplace(tokenizer(), *template_source);
  }

  [[nodiscard]] const Model& model() const { return model_; }
  [[nodiscard]] const Session& session() const { return session_; }

  // Built at its first use, since a model with an unsupported tokenizer still gives logits.
  const Tokenizer& tokenizer() {
    if (!tokenizer_) tokenizer_ = model_.tokenizer();
    return *tokenizer_;
  }

  const ChatTemplate& chat_template() {
    if (!chat_template_) chat_template_.emplace(tokenizer());
    return *chat_template_;
  }

  // Calls work(session) without the GIL to replace the text, and gives that text's number.
  template <class Work>
  uint64_t start_text(const Work& work) {
    require_idle();
    continue_text(++text_, work);
    return text_;
  }

  template <class Work>
  void continue_text(uint64_t text, const Work& work) {
    require_idle();
    if (text != text_) throw Error("the model has started another text since this stream began");
    is_busy_ = true;
    const std::unique_ptr<bool, void (*)(bool*)> reset(&is_busy_, [](bool* flag) { *flag = false; });
    const nb::gil_scoped_release released;
    work(session_);
  }

 private:
  void require_idle() const {
    if (is_busy_) throw Error("the model is in use by another thread");
  }

  Model model_;
  Session session_;
  std::optional<Tokenizer> tokenizer_;
  std::optional<ChatTemplate> chat_template_;
  uint64_t text_ = 0;  // these two are under the GIL
  bool is_busy_ = false;
};

// A text to continue, or a chat, whose reply is read for reasoning and whose start may be in the cache.
struct Prompt {
  ChatPrompt contents;
  bool is_chat = false;
};

// Works only inside next(), so nothing goes on once it is dropped.
class Generation {
 public:
  Generation(Runner& runner, const Prompt& prompt, const Sampling& sampling, int max_tokens)
      : runner_(&runner), left_(max_tokens) {
    if (max_tokens < 0) throw Error(fmt::format("max_tokens is {}, but must be 0 or more", max_tokens));
    options_ = {sampling, 0, runner_->tokenizer().end_tokens(), [] {
                  handle_signals();
                  return false;
                }};
    check_fits(prompt.contents.tokens.size(), runner_->session().context());
    if (prompt.is_chat) reply_.emplace(runner_->tokenizer(), prompt.contents);
    text_ = runner_->start_text([&](Session& session) {
      if (!prompt.is_chat) session.clear();
      session.generate(session.reuse_prefix(prompt.contents.tokens), options_, {});
    });
    options_.max_tokens = 1;
  }

  std::string next() {
    std::string text;
    while (text.empty() && !stop_reason_) {
      if (PyErr_CheckSignals() != 0) nb::raise_python_error();
      text = left_ > 0 ? step() : stop("max_tokens");
    }
    if (text.empty()) throw nb::stop_iteration();
    return text;
  }

  [[nodiscard]] std::optional<std::string_view> stop_reason() const { return stop_reason_; }

  [[nodiscard]] Object message() const {
    if (!reply_) throw Error("only a chat's stream has a message");
    const Message& reply = reply_->message();
    nb::dict message;
    message["role"] = reply.role;
    message["content"] = reply.content;
    if (!reply.reasoning.empty()) message["reasoning_content"] = reply.reasoning;
    return Object(message);
  }

 private:
  std::string step() {
    Token token = 0;
    StopReason reason{};
    runner_->continue_text(text_, [&](Session& session) {
      reason = session.generate({}, options_, [&](Token drawn) {
        token = drawn;
        return true;
      });
    });
    if (reason != StopReason::kMaxTokens) return stop(reason == StopReason::kStopToken ? "end" : "context");
    --left_;
    return reply_ ? reply_->push(token).content : characters_.push(runner_->tokenizer().piece(token));
  }

  std::string stop(std::string_view reason) {
    stop_reason_ = reason;
    return reply_ ? reply_->finish().content : characters_.finish();
  }

  Runner* runner_;  // kept alive by the binding
  GenerationOptions options_;
  int left_;
  uint64_t text_ = 0;
  TextStream characters_;
  std::optional<ReplyStream> reply_;
  std::optional<std::string_view> stop_reason_;
};

void construct(Runner* self, const std::filesystem::path& source, const DeviceName& name, int context, int threads,
               std::string_view cache, const std::optional<std::string>& chat_template) {
  const std::optional<Device> device = device_named(name);
  const SessionOptions options{.device = device ? to_string(*device) : "auto",
                               .threads = threads,
                               .context = context,
                               .cache_type = cache_type_named(cache)};
  Runner runner = [&] {
    const nb::gil_scoped_release released;
    return Runner(source, options, chat_template);
  }();
  const std::string& reason = runner.session().gpu_passed_over();
  if (!reason.empty() && PyErr_WarnFormat(PyExc_RuntimeWarning, 1, "using the CPU, not %s", reason.c_str()) != 0) {
    nb::raise_python_error();
  }
  new (self) Runner(std::move(runner));
}

std::vector<Token> tokenize(Runner& runner, std::string_view text, bool add_bos, bool special) {
  const Tokenizer& tokenizer = runner.tokenizer();
  const nb::gil_scoped_release released;
  return tokenizer.encode(text, {add_bos, special});
}

Prompt text_prompt(Runner& runner, std::string_view text, bool special) {
  return {{.tokens = tokenize(runner, text, true, special)}};
}

Prompt chat_prompt(Runner& runner, const Objects& messages, const Objects& tools, const Object& variables,
                   std::optional<bool> thinking) {
  return {render_chat(runner.chat_template(), messages, tools, variables, thinking, true), true};
}

// Defines a method that takes the parameters of `make_prompt` and then those of sampling.
template <class... Inputs, class... Parameters>
void def_generator(nb::class_<Runner>& model, const char* name, const char* summary,
                   Prompt (*make_prompt)(Runner&, Inputs...), const Parameters&... parameters) {
  const auto generate = [make_prompt](Runner& runner, Inputs... inputs, int max_tokens, float temperature, int top_k,
                                      float top_p, float min_p, float repeat_penalty, float frequency_penalty,
                                      float presence_penalty, int penalty_window, std::optional<uint64_t> seed) {
    const Sampling sampling{.penalty_window = penalty_window,
                            .repeat_penalty = repeat_penalty,
                            .frequency_penalty = frequency_penalty,
                            .presence_penalty = presence_penalty,
                            .top_k = top_k,
                            .top_p = top_p,
                            .min_p = min_p,
                            .temperature = temperature,
                            .seed = seed ? *seed : std::random_device()()};
    return Generation(runner, make_prompt(runner, inputs...), sampling, max_tokens);
  };
  const Sampling usual;
  model.def(name, generate, parameters..., or_float("temperature", usual.temperature), "top_k"_a = usual.top_k,
            or_float("top_p", usual.top_p), or_float("min_p", usual.min_p),
            or_float("repeat_penalty", usual.repeat_penalty), or_float("frequency_penalty", usual.frequency_penalty),
            or_float("presence_penalty", usual.presence_penalty), "penalty_window"_a = usual.penalty_window,
            or_none("seed"), nb::keep_alive<0, 1>(), summary);
}

using Logits = Hinted<nb::detail::const_name("Floats")>;

Logits logits(Runner& runner, const std::vector<Token>& tokens) {
  check_fits(tokens.size(), runner.session().context());
  const nb::tuple shape = nb::make_tuple(tokens.size(), runner.model().vocabulary());
  const nb::object result = nb::module_::import_("numpy").attr("empty")(shape, "float32");
  auto* next = static_cast<float*>(view_of("logits", "the result", result).tensor.data);
  runner.start_text([&](Session& session) {
    session.clear();
    session.logits(tokens, [&](std::span<const float> rows) {
      next = std::ranges::copy(rows, next).out;
      handle_signals();
    });
  });
  return Logits(result);
}

}  // namespace

void bind_model(nb::module_& module) {
  nb::class_<Generation>(module, "Generation", "An iterator over the pieces of a text, each of whole characters.")
      .def(
          "__iter__", [](Generation& self) -> Generation& { return self; }, nb::rv_policy::none)
      .def("__next__", &Generation::next)
      .def_prop_ro("stop_reason", &Generation::stop_reason,
                   "'end' if the model ended the text, 'max_tokens' or 'context' if a limit did, and None until then.")
      .def_prop_ro("message", &Generation::message, "A chat's reply so far, to append to its messages.");

  nb::class_<Runner> model(module, "Model", "A model on a device. It works on one text at a time.");
  model
      .def("__init__", construct, "source"_a, nb::kw_only(), or_none("device"), "context"_a = 0, "threads"_a = 0,
           "cache"_a = "F16", or_none("chat_template"),
           "Opens a GGUF file, a folder of safetensors or a Hugging Face name, by default on a GPU that can run it.")
      .def_prop_ro("context", [](const Runner& self) { return self.session().context(); })
      .def_prop_ro("vocabulary", [](const Runner& self) { return self.model().vocabulary(); })
      .def("tokenize", tokenize, "text"_a, nb::kw_only(), "add_bos"_a = true, "special"_a = false,
           "Markers such as <|im_end|> stay text unless `special` is set.")
      .def("logits", logits, "tokens"_a, "A row of logits for each token of a new text.");
  def_generator(model, "generate", "Streams what follows the prompt. Without a seed, it takes a random one.",
                text_prompt, "prompt"_a, nb::kw_only(), "special"_a = false,
                "max_tokens"_a = GenerationOptions{}.max_tokens);
  def_generator(model, "chat", "Streams the answer to the messages, less the model's reasoning.", chat_prompt,
                "messages"_a, nb::kw_only(), or_none("tools"), or_none("variables"), or_none("thinking"),
                "max_tokens"_a = kUsualReplyTokens);
}

}  // namespace quern::python
