// Continues a text: example_generate MODEL PROMPT
#include <iostream>

#include "quern/session.h"

int main(int count, char** arguments) try {
  if (count != 3) {
    std::cerr << "usage: example_generate MODEL PROMPT\n";
    return 2;
  }
  const quern::Model model(arguments[1]);
  const quern::Tokenizer tokenizer = model.tokenizer();
  quern::Session session(model);

  quern::TextStream stream;
  const quern::GenerationOptions options{.max_tokens = 32, .stop_tokens = tokenizer.end_tokens()};
  session.generate(tokenizer.encode(arguments[2]), options, [&](quern::Token token) {
    std::cout << stream.push(tokenizer.piece(token)) << std::flush;
    return true;  // false cancels
  });
  std::cout << stream.finish() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
