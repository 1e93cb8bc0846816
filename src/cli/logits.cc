#include <fmt/core.h>

#include "cli/commands.h"
#include "cli/output_file.h"
#include "cli/progress_bar.h"
#include "cli/start_session.h"
#include "engine/sequence.h"

namespace quern::cli {
namespace {

// NumPy's format 1.0: a magic string, the length of a description, and that description padded to align the data.
std::string npy_header(size_t rows, int columns) {
  using namespace std::string_view_literals;
  constexpr std::string_view kMagic = "\x93NUMPY\x01\x00"sv;
  constexpr size_t kLength = 128 - kMagic.size() - sizeof(uint16_t);
  const std::string description =
      fmt::format("{{'descr': '<f4', 'fortran_order': False, 'shape': ({}, {})}}", rows, columns);
  return fmt::format("{}{}{}{:<{}}\n", kMagic, static_cast<char>(kLength), '\0', description, kLength - 1);
}

}  // namespace

void logits(const LogitsArguments& arguments) {
  const std::span<const Token> tokens = arguments.tokens;
  const Model model(arguments.model.source, download_bar());
  check_tokens(tokens, model.vocabulary());
  check_fits(tokens.size(), model.trained_context());
  OutputFile file(arguments.output);
  Session session = start_session(model, arguments.model, {.context = static_cast<int>(tokens.size())});

  const std::string header = npy_header(tokens.size(), model.vocabulary());
  file.write(std::as_bytes(std::span(header)));
  const size_t stride = arguments.step ? 1 : tokens.size();
  for (size_t first = 0; first < tokens.size(); first += stride) {
    session.logits(tokens.subspan(first, stride), [&](std::span<const float> rows) { file.write(as_bytes(rows)); });
  }
  file.finish();
}

}  // namespace quern::cli
