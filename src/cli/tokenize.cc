#include <fmt/format.h>

#include "cli/commands.h"
#include "cli/console.h"
#include "cli/progress_bar.h"
#include "cli/read_text.h"

namespace quern::cli {

void tokenize(const TokenizeArguments& arguments) {
  const Tokenizer tokenizer(arguments.source, download_bar());
  const std::vector<Token> tokens =
      tokenizer.encode(read_text(arguments.file), {.add_bos = false, .parse_control = arguments.special});
  print(fmt::format("[{}]\n", fmt::join(tokens, ", ")));
}

}  // namespace quern::cli
