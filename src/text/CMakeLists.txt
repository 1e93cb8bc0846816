quern_library(text
  SOURCES byte_pair.cc chat_template.cc literal_tokens.cc normalize.cc parse_messages.cc pre_tokenizer.cc
          pre_tokenizer_rules.cc reply_stream.cc sentence_piece.cc subword_model.cc text_stream.cc tokenizer.cc utf8.cc
          vocabulary.cc
          jinja/budget.cc jinja/filters.cc jinja/lexer.cc jinja/methods.cc jinja/operators.cc jinja/parser.cc
          jinja/print.cc jinja/read_json.cc jinja/renderer.cc jinja/text.cc jinja/value.cc
  USES quern_models PkgConfig::pcre2 unistring)
