#include "quern/tokenizer.h"

#include <fmt/core.h>
#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>
#include <iterator>
#include <random>
#include <sstream>

#include "text/draft.h"
#include "text/normalize.h"
#include "text/pre_tokenizer.h"
#include "text/utf8.h"

namespace quern {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

std::string decode(const Tokenizer& tokenizer, const std::vector<Token>& tokens) {
  std::string text;
  for (const Token token : tokens) text += tokenizer.piece(token);
  return text;
}

TEST(SentencePiece, JoinsByScoreThenFromTheLeft) {
  EXPECT_THAT(sentence_piece().cut("abc b"), ElementsAre("▁", "a", "bc", "▁b"));
  EXPECT_THAT(sentence_piece().cut("aaa"), ElementsAre("▁", "aa", "a"));
  EXPECT_THAT(sentence_piece().set("add_space_prefix", false).cut("c▁b"), ElementsAre("c", "▁b"));
  EXPECT_THAT(sentence_piece().cut(""), IsEmpty());
}

TEST(SentencePiece, FallsBackToBytesOrUnknown) {
  EXPECT_THAT(sentence_piece().cut("é"), ElementsAre("▁", "<0xC3>", "<0xA9>"));
  EXPECT_THAT(sentence_piece(false).cut("é"), ElementsAre("▁", "<unk>"));
}

TEST(SentencePiece, AddsNoSecondSpaceAfterAControlToken) {
  EXPECT_THAT(sentence_piece().cut("<s> b</s>b", {.parse_control = true}), ElementsAre("<s>", "▁b", "</s>", "▁b"));
}

TEST(SentencePiece, Gemma4JoinsInTheOrderOfTheMerges) {
  const Draft draft = sentence_piece().set("model", std::string("gemma4")).set("merges", Strings{"a b", "b c", "▁ b"});
  EXPECT_THAT(draft.cut("abc baaé"), ElementsAre("ab", "c", "▁b", "a", "a", "<0xC3>", "<0xA9>"));
}

TEST(BytePair, JoinsInTheOrderOfTheMerges) {
  EXPECT_THAT(byte_pair("gpt-2").cut("abc"), ElementsAre("a", "bc"));
  EXPECT_THAT(byte_pair("gpt-2").cut("aaaaa"), ElementsAre("aaaa", "a"));
}

TEST(BytePair, Llama3TakesWholeWords) { EXPECT_THAT(byte_pair("llama-bpe").cut("abc"), ElementsAre("abc")); }

TEST(BytePair, QwenNormalizesUnlessTheFileSaysOtherwise) {
  EXPECT_EQ(byte_pair("qwen2").cut("e\u0301").size(), 2);
  EXPECT_EQ(byte_pair("qwen2").set("normalizer.nfc", false).cut("e\u0301").size(), 3);
}

TEST(BytePair, RefusesAByteThatItCannotSpell) {
  EXPECT_THAT([] { return byte_pair("gpt-2", 255).cut("a\xFF"); }, refuses("0xFF"));
}

TEST(Tokenizer, ReadsControlTokensOnlyOnRequest) {
  EXPECT_THAT(sentence_piece().cut("<s>"), ElementsAre("▁", "<s", ">"));
  EXPECT_THAT(sentence_piece().cut("b</s>b", {.parse_control = true}), ElementsAre("<s>", "▁b", "</s>", "▁b"));
}

TEST(Tokenizer, KeepsAMislabelledEndOfTurnOutOfPlainText) {
  const Draft draft = byte_pair("qwen2").add(TokenType::kUserDefined, {"<|im_end|>"});
  EXPECT_EQ(draft.cut("<|im_end|>").size(), 10);
  EXPECT_EQ(draft.build().encode("<|im_end|>", {.parse_control = true}), draft.build().end_tokens());
}

TEST(Tokenizer, TakesTheLongestUserDefinedToken) {
  const Draft draft = byte_pair("gpt-2").add(TokenType::kUserDefined, {"<t", "<think>"});
  EXPECT_THAT(draft.cut("a<think><th"), ElementsAre("a", "<think>", "<t", "h"));
}

TEST(Tokenizer, AddsOneBos) {
  EXPECT_THAT(sentence_piece().cut("b", {}), ElementsAre("<s>", "▁b"));
  EXPECT_THAT(sentence_piece().cut("<s>b", {.parse_control = true}), ElementsAre("<s>", "▁b"));
  EXPECT_THAT(sentence_piece().set("add_bos_token", false).cut("b", {}), ElementsAre("▁b"));
  EXPECT_THAT(byte_pair("gpt-2").set("bos_token_id", int64_t{'!'}).cut("b", {}), ElementsAre("b"));
  EXPECT_THAT(byte_pair("llama-bpe").set("bos_token_id", int64_t{'!'}).cut("b", {}), ElementsAre("!", "b"));
}

TEST(Tokenizer, NamesWhatIsWrongWithAVocabulary) {
  const auto expect_refusal = [](const Draft& draft, const std::string& cause) {
    EXPECT_THAT([&] { return draft.build(); }, refuses(cause));
  };
  expect_refusal(Draft(), "no tokenizer");
  expect_refusal(Draft().set("model", std::string("bert")), "'bert'");
  expect_refusal(Draft().set("model", std::string("gpt2")), "no pre-tokenizer");
  expect_refusal(byte_pair("default"), "'default'");
  expect_refusal(byte_pair("gpt-2").set("merges", Strings{"ab"}), "merges");
  expect_refusal(sentence_piece().set("eos_token_id", int64_t{9999}), "9999");
  expect_refusal(sentence_piece().set("scores", std::vector<double>{1}), "scores has 1 entries");
  expect_refusal(sentence_piece().set("token_type", std::vector<int64_t>{1}), "token_type has 1 entries");
  expect_refusal(sentence_piece().add(TokenType::kByte, {"<0xZZ>"}), "<0xZZ>");
  EXPECT_THAT([] { return sentence_piece().build().piece(9999); }, refuses("9999"));
}

class EveryKind : public testing::TestWithParam<std::string> {
 protected:
  Tokenizer tokenizer_ = (GetParam() == "spm" ? sentence_piece().set("add_space_prefix", false) : byte_pair(GetParam()))
                             .set("normalizer.nfc", false)
                             .build();
};

TEST_P(EveryKind, LosesNoByteOfInvalidText) {
  std::mt19937 random;
  std::string text(20'000, 0);
  for (char& byte : text) byte = static_cast<char>(random());
  text += "\xF0\x9F";
  EXPECT_EQ(decode(tokenizer_, tokenizer_.encode(text, kPlain)), text);
}

// Recursive matching would overflow the stack here, and quadratic merging wouldn't finish.
TEST_P(EveryKind, TakesVeryLongRuns) {
  for (const char character : {'a', 'A', ' ', '\n', '7'}) {
    const std::string text = std::string(1 << 18, character) + "x";
    const std::vector<Token> tokens = tokenizer_.encode(text, kPlain);
    EXPECT_TRUE(decode(tokenizer_, tokens) == text);
    if (character == 'a') {
      EXPECT_EQ(tokens.size(), (1 << 16) + 1);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Tokenizer, EveryKind,
                         testing::Values("spm", "gpt-2", "smollm", "llama-bpe", "qwen2", "qwen35", "tekken", "gpt-4o",
                                         "deepseek-coder"));

TEST(PreTokenizer, CutsAsEachFamilyDoes) {
  const auto cut = [](std::string_view name) {
    std::string words;
    PreTokenizer(pre_tokenizer_rules(name)).split("I'LL goOn 1234  x!\r\n", [&](std::string_view word) {
      words.append(word).push_back('|');
    });
    return words;
  };
  EXPECT_EQ(cut("gpt-2"), "I|'|LL| goOn| 1234| | x|!|\r\n|");
  EXPECT_EQ(cut("smollm"), "I|'|LL| goOn| |1|2|3|4| | x|!|\r\n|");
  EXPECT_EQ(cut("llama-bpe"), "I|'LL| goOn| |123|4| | x|!\r\n|");
  EXPECT_EQ(cut("qwen2"), "I|'LL| goOn| |1|2|3|4| | x|!\r\n|");
  EXPECT_EQ(cut("tekken"), "I|'LL| go|On| |1|2|3|4| | x|!\r\n|");
  EXPECT_EQ(cut("gpt-4o"), "I'LL| go|On| |123|4| | x|!\r\n|");
}

TEST(Utf8, RefusesOverlongFormsSurrogatesAndTooHighCodes) {
  for (const auto* bad : {"\x80", "\xC1\xBF", "\xE0\x9F\xBF", "\xED\xA0\x80", "\xF0\x8F\xBF\xBF", "\xF4\x90\x80\x80"}) {
    EXPECT_EQ(valid_utf8_length(bad), 0);
  }
  EXPECT_EQ(valid_utf8_length("a\u0080\u0800\uD7FF\U00010000\U0010FFFF"), 17);
}

TEST(TextStream, HoldsBackUnfinishedCharactersAndReplacesBadBytes) {
  TextStream stream;
  EXPECT_EQ(stream.push("a\xE2\x82"), "a");
  EXPECT_EQ(stream.push("\xAC\xFF\xE2\x82z\xF0"), "€\uFFFD\uFFFDz");
  EXPECT_EQ(stream.finish(), "\uFFFD");
  EXPECT_EQ(stream.finish(), "");
}

// The ggml authors' texts and token ids, which aren't part of this repository.
class PublishedVocabulary : public testing::TestWithParam<std::string> {};

TEST_P(PublishedVocabulary, GivesThePublishedIds) {
  const std::string path = fmt::format("{}/ggml-vocab-{}.gguf", QUERN_VOCAB_FOLDER, GetParam());
  if (!std::filesystem::exists(path)) GTEST_SKIP() << path << " is absent";
  const Tokenizer tokenizer(path);
  std::stringstream inputs;
  inputs << std::ifstream(path + ".inp").rdbuf();
  const std::string texts = inputs.str();
  constexpr std::string_view kSeparator = "\n__ggml_vocab_test__\n";

  std::ifstream outputs(path + ".out");
  size_t start = 0;
  for (std::string line; std::getline(outputs, line);) {
    const size_t end = texts.find(kSeparator, start);
    ASSERT_NE(end, std::string::npos);
    const std::string text = texts.substr(start, end - start);
    std::istringstream ids(line);
    EXPECT_EQ(tokenizer.encode(text, kPlain), std::vector<Token>(std::istream_iterator<Token>(ids), {})) << text;
    start = end + kSeparator.size();
  }
  EXPECT_GT(start, 0);
  EXPECT_EQ(texts.find(kSeparator, start), std::string::npos);
}

INSTANTIATE_TEST_SUITE_P(Tokenizer, PublishedVocabulary, testing::Values("gpt-2", "llama-spm", "mpt"));

TEST(Nfc, ComposesAroundBytesThatAreNotUtf8) {
  EXPECT_EQ(to_nfc("e\u0301\xff\u1100\u1161\xe2\x82"), "\u00e9\xff\uac00\xe2\x82");
}

}  // namespace
}  // namespace quern
