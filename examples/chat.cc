// Answers each question in turn: example_chat MODEL QUESTION...
#include "quern/chat.h"

#include <iostream>

#include "quern/session.h"

int main(int count, char** arguments) try {
  if (count < 3) {
    std::cerr << "usage: example_chat MODEL QUESTION...\n";
    return 2;
  }
  const quern::Model model(arguments[1]);
  const quern::Tokenizer tokenizer = model.tokenizer();
  const quern::ChatTemplate chat_template(tokenizer);
  const quern::GenerationOptions options{.stop_tokens = tokenizer.end_tokens()};
  quern::Session session(model);

  std::vector<quern::Message> messages;
  for (const char* question : std::span(arguments + 2, count - 2)) {
    messages.push_back({"user", question});
    const quern::ChatPrompt prompt = chat_template.render(messages);
    quern::ReplyStream reply(tokenizer, prompt);
    session.generate(session.reuse_prefix(prompt.tokens), options, [&](quern::Token token) {
      std::cout << reply.push(token).content << std::flush;
      return true;
    });
    std::cout << reply.finish().content << '\n';
    messages.push_back(reply.message());
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
