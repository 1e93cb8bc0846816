quern_library(text
  SOURCES byte_pair.cc literal_tokens.cc normalize.cc pre_tokenizer.cc pre_tokenizer_rules.cc sentence_piece.cc
          subword_model.cc text_stream.cc tokenizer.cc utf8.cc vocabulary.cc
  USES quern_models PkgConfig::pcre2 unistring)
