// The command line's grammar, and exit codes.
#include <CLI/CLI.hpp>
#include <csignal>
#include <functional>
#include <limits>
#include <random>

#include "backends/devices.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "engine/sequence.h"
#include "quern/error.h"

namespace quern::cli {
namespace {

constexpr int kFailure = 1;
constexpr int kUsageError = 2;
constexpr int kMaxThreads = 1024;

// Runs a check of the library's on arguments, whose failure is then a usage error.
void check_usage(const std::function<void()>& check) {
  try {
    check();
  } catch (const Error& error) {
    throw CLI::ValidationError(error.what());
  }
}

void check_device(const std::string& name) {
  check_usage([&] { parse_device(name); });
}

// CLI11 alone would read 010 as octal, and wrap -1 around in an unsigned number.
const CLI::Validator& decimal() {
  static const CLI::Validator validator(
      [](std::string& text) -> std::string {
        if (text.empty() || text.find_first_not_of("0123456789") != std::string::npos) {
          return "'" + text + "' isn't a whole number of 0 or more";
        }
        text.erase(0, std::min(text.find_first_not_of('0'), text.size() - 1));
        return "";
      },
      "");
  return validator;
}

void add_count(CLI::App& command, const std::string& name, auto& value, int least, const std::string& help,
               int most = std::numeric_limits<int>::max()) {
  command.add_option(name, value, help)->transform(decimal())->check(CLI::Range(least, most).description(""));
}

void add_source(CLI::App& command, std::string& source) {
  command.add_option("MODEL", source, "A GGUF file, hf:owner/repo[:QUANT], or a folder or hub name of safetensors")
      ->required();
}

void add_device(CLI::App& command, std::string& device) {
  command
      .add_option("--device", device,
                  "auto, cpu, cuda[:N], metal, metal-emulator, or reference for an exact and slow run")
      ->each(check_device);
}

CLI::Option* add_list(CLI::App& command, const std::string& name, auto& values, const std::string& help) {
  return command.add_option(name, values, help)->delimiter(',')->allow_extra_args(false)->default_str("");
}

void add_model(CLI::App& command, ModelArguments& model) {
  add_source(command, model.source);
  add_device(command, model.device);
  add_count(command, "--threads", model.threads, 0, "CPU threads; 0 picks", kMaxThreads);
  const auto set_cache = [&model](const std::string& name) {
    model.cache_type = name == "f16" ? CacheType::kF16 : CacheType::kQ8_0;
  };
  command.add_option_function<std::string>("--cache", set_cache, "The KV cache's format; q8_0 halves its memory")
      ->transform(CLI::IsMember({"f16", "q8_0"}, CLI::ignore_case))
      ->default_str("f16");
}

void add_sampling(CLI::App& command, Sampling& sampling) {
  const auto add = [&](const std::string& name, auto& value, const std::string& help) {
    return command.add_option(name, value, help)->group("Sampling");
  };
  add("--temperature", sampling.temperature, "0 is greedy");
  add("--top-k", sampling.top_k, "Keep the k likeliest tokens; 0 keeps all")->transform(decimal());
  add("--top-p", sampling.top_p, "Keep the likeliest tokens that hold this share");
  add("--min-p", sampling.min_p, "Keep tokens at least this likely, relative to the likeliest");
  add("--repeat-penalty", sampling.repeat_penalty, "Divides the logits of recent tokens");
  add("--frequency-penalty", sampling.frequency_penalty, "Subtracted for each recent use of a token");
  add("--presence-penalty", sampling.presence_penalty, "Subtracted once from a recent token");
  add("--penalty-window", sampling.penalty_window, "How many tokens count as recent")->transform(decimal());
  add("--seed", sampling.seed, "The same seed gives the same tokens")->transform(decimal())->default_str("");
  command.parse_complete_callback([&sampling] { check_usage([&] { check_sampling(sampling); }); });
}

void add_file(CLI::App& command, std::string& file) {
  command.add_option("--file", file, "UTF-8 text; - is standard input");
}

void add_special(CLI::App& command, bool& special) {
  command.add_flag("--special", special, "Read markers such as <|im_end|> in the text as control tokens");
}

void add_chat(CLI::App& command, RunArguments& arguments) {
  CLI::Option* raw = command.add_flag("--raw", arguments.raw, "Continue the text as it is, without the chat template");
  const auto set_thinking = [&arguments](const std::string& value) { arguments.thinking = value == "on"; };
  for (CLI::Option* option :
       {command.add_flag("--chat", arguments.chat,
                         "Chat even after a PROMPT, or from a pipe with a message on each line"),
        command.add_option("--system", arguments.system, "The system prompt"),
        command
            .add_option_function<std::string>("--think", set_thinking,
                                              "Whether a model that has the choice reasons first")
            ->check(CLI::IsMember({"on", "off"})),
        command.add_option("--template", arguments.template_file,
                           "A Jinja file to use in place of the model's template"),
        command.add_option("--variables", arguments.variables, "A JSON object of variables for the template"),
        command.add_flag("--verbose", arguments.verbose, "Count each turn's tokens, and those found in the cache")}) {
    option->excludes(raw)->excludes("--special")->group("Chat");
  }
}

void add_run(CLI::App& app, RunArguments& arguments) {
  CLI::App& command = *app.add_subcommand("run", "Chat, answer one prompt, or continue a text");
  add_model(command, arguments.model);
  command.add_option("PROMPT", arguments.prompt,
                     "If absent, a terminal chats, and any other standard input is the prompt");
  add_count(command, "--max-tokens", arguments.max_tokens, 1,
            "The most tokens to generate; 4096 in a reply, or else 1024");
  add_count(command, "--context", arguments.context, 0,
            "Tokens in the KV cache; 0 fits it to the prompt and the reply, or takes up to 16384 for a chat");
  add_special(command, arguments.special);
  add_chat(command, arguments);
  arguments.sampling.seed = std::random_device()();
  add_sampling(command, arguments.sampling);
  command.callback([&arguments] { run(arguments); });
}

CLI::Option* add_operations(CLI::App& command, benchmark::Selection& selection) {
  CLI::Option* ops = command.add_flag("--ops")->description("Time each operation and format, in place of a MODEL");
  const CLI::Validator positive = CLI::Range(1, std::numeric_limits<int>::max()).description("");
  for (CLI::Option* option :
       {add_list(command, "--filter", selection.wanted, "Time only rows with one of these in their names"),
        add_list(command, "--tokens", selection.tokens, "Of products")->transform(decimal())->check(positive),
        add_list(command, "--shape", selection.shape, "Of matmul's weights")
            ->delimiter('x')
            ->type_name("ROWSxCOLUMNS")
            ->transform(decimal())
            ->check(positive)}) {
    option->needs(ops)->group("Operations");
  }
  return ops->group("Operations");
}

void check_operations(const CLI::App& command, const benchmark::Selection& selection) {
  for (const CLI::Option* option : command.parse_order()) {
    const std::string name = option->get_name();
    if (option->get_group() != "Operations" && name != "--device" && name != "--threads" && name != "--json") {
      throw CLI::ExcludesError("--ops", name);
    }
  }
  if (!selection.shape.empty() && selection.shape.size() != 2) {
    throw CLI::ValidationError("--shape", "give it as ROWSxCOLUMNS, such as 14336x4096");
  }
}

void add_bench(CLI::App& app, BenchArguments& arguments, benchmark::Selection& selection) {
  CLI::App& command = *app.add_subcommand("bench", "Measure prefill and decode speed, or that of each operation");
  add_model(command, arguments.model);
  add_count(command, "--prompt", arguments.prompt, 0, "Tokens to prefill in each sequence");
  add_count(command, "--generate", arguments.generate, 0, "Tokens to decode after the prompt");
  add_count(command, "--batch", arguments.batch, 1, "Sequences");
  add_count(command, "--depth", arguments.depth, 0, "Tokens already in the cache before the prompt");
  add_count(command, "--repeat", arguments.repeat, 1, "Timed runs, of which the median counts");
  command.add_flag("--json", arguments.json, "Print one JSON object");
  add_sampling(command, arguments.sampling);
  const CLI::Option* model = command.get_option("MODEL")->required(false);
  const CLI::Option* ops = add_operations(command, selection);
  command.callback([&command, &arguments, &selection, model, ops] {
    if (*ops) {
      check_operations(command, selection);
      return bench_operations(arguments, selection);
    }
    if (!*model) throw CLI::RequiredError("MODEL or --ops");
    if (arguments.prompt == 0 && arguments.generate == 0) {
      throw CLI::ValidationError("--prompt and --generate are both 0, so there is nothing to measure");
    }
    bench(arguments);
  });
}

void add_selftest(CLI::App& app, SelftestArguments& arguments) {
  CLI::App& command = *app.add_subcommand("selftest", "Check a device's kernels against the reference");
  add_device(command, arguments.device);
  add_list(command, "--filter", arguments.wanted, "Run only tests with one of these in their names, such as rope,Q4_K");
  add_list(command, "--skip", arguments.unwanted, "Leave out tests with one of these in their names");
  command.add_option("--seed", arguments.seed, "The number of each test's first case")->transform(decimal());
  add_count(command, "--cases", arguments.cases, 1, "Cases of each test that has many, in place of its own number");
  command.callback([&arguments] { selftest(arguments); });
}

void add_logits(CLI::App& app, LogitsArguments& arguments) {
  CLI::App& command = *app.add_subcommand("logits", "Write the logits of each position to a NumPy file");
  add_model(command, arguments.model);
  add_list(command, "--tokens", arguments.tokens, "Token ids, such as 1,2,3")->required()->transform(decimal());
  command.add_option("--output", arguments.output, "The .npy file to write")->required();
  command.add_flag("--step", arguments.step, "Feed one token at a time, through the decode path");
  command.callback([&arguments] { logits(arguments); });
}

void add_tokenize(CLI::App& app, TokenizeArguments& arguments) {
  CLI::App& command = *app.add_subcommand("tokenize", "Print a text's token ids as a JSON array");
  add_source(command, arguments.source);
  add_file(command, arguments.file);
  add_special(command, arguments.special);
  command.callback([&arguments] { tokenize(arguments); });
}

void add_perplexity(CLI::App& app, PerplexityArguments& arguments) {
  CLI::App& command = *app.add_subcommand("perplexity", "Measure perplexity, and KL divergence from another model");
  add_model(command, arguments.model);
  add_file(command, arguments.file);
  add_count(command, "--context", arguments.context, 2, "Tokens in each window; 512, or the trained context if less");
  CLI::Option* against = command.add_option("--against", arguments.against, "A model to take as the truth");
  command.add_option("--against-device", arguments.against_device, "Its device, if not the same")
      ->each(check_device)
      ->needs(against);
  command.callback([&arguments] { perplexity(arguments); });
}

void add_inspect(CLI::App& app, InspectArguments& arguments) {
  CLI::App& command = *app.add_subcommand("inspect", "Print a model's metadata, tensors and memory needs");
  add_source(command, arguments.source);
  command.callback([&arguments] { inspect(arguments); });
}

int run_command_line(int argc, char** argv) {
  CLI::App app("Runs GGUF language models on CPUs and GPUs.", "quern");
  app.set_version_flag("--version", "quern " QUERN_VERSION);
  app.option_defaults()->always_capture_default();
  app.require_subcommand(0, 1);
  RunArguments run_arguments;
  BenchArguments bench_arguments;
  benchmark::Selection selection;
  SelftestArguments selftest_arguments;
  LogitsArguments logits_arguments;
  TokenizeArguments tokenize_arguments;
  PerplexityArguments perplexity_arguments;
  InspectArguments inspect_arguments;
  add_run(app, run_arguments);
  add_bench(app, bench_arguments, selection);
  add_selftest(app, selftest_arguments);
  add_logits(app, logits_arguments);
  add_tokenize(app, tokenize_arguments);
  add_perplexity(app, perplexity_arguments);
  add_inspect(app, inspect_arguments);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageError;
  }
  if (!app.get_subcommands().empty()) return 0;
  std::cerr << app.help();
  return kUsageError;
}

}  // namespace
}  // namespace quern::cli

int main(int argc, char** argv) {
  std::signal(SIGPIPE, SIG_IGN);
  try {
    return quern::cli::run_command_line(argc, argv);
  } catch (const quern::cli::OutputClosed&) {
    return 0;
  } catch (const std::bad_alloc&) {
    quern::cli::tell("out of memory");
  } catch (const std::exception& error) {
    quern::cli::tell(error.what());
  }
  return quern::cli::kFailure;
}
