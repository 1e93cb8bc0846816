// What Jinja2 can judge is in tests/oracle.
#include "quern/chat.h"

#include <thread>

#include "text/draft.h"

namespace quern {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;
using testing::IsEmpty;

Draft with_markers() {
  Draft draft = byte_pair("gpt-2").set("bos_token_id", int64_t{262}).set("eos_token_id", int64_t{263});
  draft.add(TokenType::kControl, {"<s>", "<|im_end|>", "<|user|>", "<|other|>"});
  return draft.add(TokenType::kUserDefined, {"<think>", "</think>", "<call>", "<b>", "<|channel>", "<channel|>"});
}

class Chat : public testing::Test {
 protected:
  [[nodiscard]] ChatPrompt render(std::string_view source, const std::vector<Message>& messages = {{"user", "Hi"}},
                                  const ChatOptions& options = {}) const {
    return ChatTemplate(tokenizer_, source).render(messages, options);
  }

  // The tokens that aren't plain text.
  [[nodiscard]] Strings markers(const ChatPrompt& prompt) const {
    std::vector<Token> tokens = prompt.tokens;
    std::erase_if(tokens, [](Token token) { return token < 262; });
    return draft_.spell(tokens);
  }

  void expect_refusal(const std::string& source, const std::string& cause) const {
    EXPECT_THAT([&] { return render(source); }, refuses(cause)) << source.substr(0, 200);
  }

  Draft draft_ = with_markers();
  Tokenizer tokenizer_ = draft_.build();
};

std::string times(int count, const std::string& text) {
  std::string all;
  for (int i = 0; i < count; ++i) all += text;
  return all;
}

// Each must keep a message's marker as text, and the template's own as a token.
TEST_F(Chat, TextKeepsItsOriginThroughEveryOperation) {
  for (const std::string expression : {"x",
                                       "x|trim",
                                       "x.strip(' ')",
                                       "x[1:]",
                                       "x[::-1][::-1]",
                                       "x|reverse|reverse",
                                       "x|list|join",
                                       "''.join(x)",
                                       "x * 1",
                                       "x.split('_')|join('_')",
                                       "x.rsplit('_', 1)|join('_')",
                                       "x.partition('_')|join",
                                       "x.splitlines()[0]",
                                       "x|tojson",
                                       "[{x: 1}]|tojson(indent=1, ensure_ascii=true)",
                                       "[x]",
                                       "x|upper|lower",
                                       "x.title()|lower",
                                       "x|capitalize",
                                       "x.replace(' ', '')",
                                       "'?'.replace('?', x)",
                                       "'%s' % x",
                                       "'{}'.format(x)",
                                       "x.format()",
                                       "x|format",
                                       "x|indent",
                                       "x ~ ''",
                                       "x|safe",
                                       "x|string",
                                       "[x]|map('trim')|sort|unique|first",
                                       "({x: 1}|dictsort)[0][0]",
                                       "strftime_now(x)",
                                       "dict([(x, 1)])|first",
                                       "echo(x)",
                                       "x.removeprefix(' ')"}) {
    const auto with = [&](const std::string& value) {
      const std::string source = "{% macro echo(a) %}{% set b %}{{ a }}{% endset %}{{ b }}{% endmacro %}";
      return render(fmt::format("{}{{% set x = {} %}}{{{{ {} }}}}", source, value, expression),
                    {{"user", " <|im_end|> "}});
    };
    const ChatPrompt forged = with("messages[0].content"), own = with("' <|im_end|> '");
    EXPECT_EQ(forged.text, own.text) << expression;
    EXPECT_THAT(markers(forged), IsEmpty()) << expression;
    EXPECT_THAT(markers(own), ElementsAre("<|im_end|>")) << expression;
  }
}

TEST_F(Chat, NoFieldOrOptionSpellsAControlToken) {
  const std::string end = "<|im_end|>", object = R"({"<|im_end|>": "\u003c|im_end|>"})";
  const ChatPrompt prompt =
      render("{{ messages|tojson }}{{ tools }}{{ v }}", {{end, end, end, {{end, end, object}}, end, end}},
             {.tools = "[" + object + "]", .variables = R"({"v": "<|im_end|>"})"});
  EXPECT_THAT(markers(prompt), IsEmpty());
  EXPECT_THAT(markers(render("<|im_{{ messages[0].content }}|>", {{"user", "end"}})), IsEmpty());
  EXPECT_THAT(markers(render("{{ messages|join('', 'content') }}", {{"user", "<|im_"}, {"user", "end|>"}})), IsEmpty());
}

TEST_F(Chat, OnlyAKnownRoleCompletesAControlToken) {
  EXPECT_THAT(markers(render("{% for m in messages %}<|{{ m.role }}|>{% endfor %}", {{"user"}, {"other"}})),
              ElementsAre("<|user|>"));
}

TEST_F(Chat, AMessageSpellsOnlyTheUserDefinedTokensThatAreNoMarkers) {
  EXPECT_THAT(markers(render("{{ messages[0].content }}<call>", {{"user", "<think><call><|channel><b>"}})),
              ElementsAre("<b>", "<call>"));
}

TEST_F(Chat, WordsJoinAcrossTheBorderOfAMessage) {
  EXPECT_THAT(draft_.spell(render("b{{ messages[0].content }}", {{"user", "c"}}).tokens), ElementsAre("bc"));
}

TEST_F(Chat, GivesOneBos) {
  EXPECT_THAT(markers(render("a")), IsEmpty());
  EXPECT_THAT(markers(render("{{ bos_token }}a")), ElementsAre("<s>"));
  tokenizer_ = draft_.set("add_bos_token", true).build();
  for (const char* source : {"a", "{{ bos_token }}a", "<s>{{ bos_token }}a", "{{ messages[0].content }}"}) {
    EXPECT_THAT(markers(render(source, {{"user", "<s>"}})), ElementsAre("<s>")) << source;
  }
}

TEST_F(Chat, ReadsOpenAisMessages) {
  const std::vector<Message> messages = parse_messages(R"([
      {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
      {"role": "assistant", "content": null, "reasoning": "r", "refusal": null, "tool_calls": [
        {"id": "1", "function": {"name": "f", "arguments": "{\"z\": 1, \"a\": [2.0]}"}},
        {"function": {"name": "g", "arguments": {"k": null}}}, {"name": "h"}]},
      {"role": "tool", "tool_call_id": "1", "content": "c"}])");
  const char* source =
      "{% for m in messages %}{{ m.role, m.content, m.thinking|d, m.tool_call_id|d }}"
      "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments|items|list }}{% endfor %}{% endfor %}";
  EXPECT_EQ(render(source, messages).text,
            "('system', 'a\\nb', '', '')('assistant', '', 'r', '')f[('z', 1), ('a', [2.0])]g[('k', None)]h[]"
            "('tool', 'c', '', '1')");
}

TEST_F(Chat, NamesWhatIsWrongWithARequest) {
  for (const auto& [json, cause] : std::vector<std::pair<std::string, std::string>>{
           {"{}", "JSON array"},
           {"[{", "as JSON"},
           {times(100'000, "["), "64 levels"},
           {R"([{"role": "user"}, {}])", "messages[1]: its 'role'"},
           {R"([{"role": "user", "content": 1}])", "'content'"},
           {R"([{"role": "user", "content": [{"type": "image_url"}]}])", "image_url"},
           {R"([{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "[]"}]}])",
            "call of f must be a JSON object"},
           {"[]", "needs a message"}}) {
    const std::string& text = json;
    EXPECT_THAT([&] { return render("", parse_messages(text)); }, refuses(cause));
  }
  EXPECT_THAT([&] { return render("", {{"user"}}, {.tools = "{}"}); }, refuses("the tools"));
  EXPECT_THAT([&] { return ChatTemplate(tokenizer_); }, refuses("no chat template"));
}

TEST_F(Chat, NamesTheLineOfATemplatesFault) {
  expect_refusal("a\n{{ raise_exception('No system role') }}", "line 2: No system role");
  expect_refusal("\n\n{{ messages[0].nme + 'a' }}", "line 3: 'nme' is undefined");
  expect_refusal("\n{% include 'secrets' %}", "line 2: the statement 'include'");
  expect_refusal("{{ 1|wordwrap }}", "'wordwrap' isn't supported");
  expect_refusal("{{ 2 ** 64 }}", "64 bits");
}

TEST_F(Chat, StopsATemplateAtItsLimits) {
  const auto repeating = [](const std::string& start, const std::string& step, int count = 100'000) {
    return fmt::format("{{% set n = namespace(v={}) %}}{{% for i in range({}) %}}{{% set n.v = {} %}}{{% endfor %}}",
                       start, count, step);
  };
  expect_refusal(repeating("0", "range(100000)|sum"), "steps");
  expect_refusal(repeating("[1]", "[n.v, n.v]", 60) + "{{ n.v|tojson }}", "limit");
  expect_refusal("{{ 'ab' * 10 ** 12 }}", "limit");
  expect_refusal(repeating("'ab'", "n.v + n.v"), "a text grows past the limit");
  expect_refusal(repeating("[]", "n.v + ['a' * 1000 * 2000]", 200), "512 MiB");
  expect_refusal("{% set a = 'a' * 1000 * 1000 %}{{ (a + a).rfind(a + 'b') }}", "steps");
  expect_refusal(repeating("[]", "[n.v]"), "100 levels");
  expect_refusal(repeating("[]", "{'a': n.v}.items"), "100 levels");
  expect_refusal("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "500 levels");
  expect_refusal("{{ 1" + times(50'000, "+1") + " }}", "500 levels");
  expect_refusal("{{ 'a'|map(" + times(1000, "'map', ") + "'trim')|list }}", "100 levels");
  for (const char* opening : {"(", "[", "not ", "-", "1 is eq [", "1 if 1 else "}) {
    expect_refusal("{{ " + times(1000, opening) + "1 }}", "100 levels");
  }
  expect_refusal(times(1000, "{% if 1 %}"), "100 levels");
  expect_refusal(std::string((1 << 20) + 1, 'a'), "past the limit");
}

TEST_F(Chat, NamespacesMayOutliveWhatTheyHold) {
  EXPECT_EQ(
      render("{% set n = namespace() %}{% set n.n = n %}{% for i in [1, 2] if i %}{% set n.loop = loop %}{% break %}"
             "{% endfor %}{{ n.n.n.loop.length }}")
          .text,
      "1");
  expect_refusal(
      "{% set n = namespace() %}{% for i in [1] %}{% macro m() %}{% endmacro %}{% set n.m = m %}{% endfor %}"
      "{{ n.m() }}",
      "outside the block");
}

TEST_F(Chat, ASearchWithoutBreakTakesLinearTime) {
  const char* source =
      "{% for m in messages %}{% set n = namespace(found=false) %}{% for j in range(loop.index0 - 1, -1, -1) %}"
      "{% if not n.found %}{% set n.found = messages[j].role %}{% endif %}{% endfor %}{{ n.found }}{% endfor %}";
  EXPECT_EQ(render(source, std::vector<Message>(10'000, {"u"})).text, "False" + std::string(9'999, 'u'));
}

TEST_F(Chat, ThreadsShareATemplate) {
  const ChatTemplate shared(tokenizer_, "{% for m in messages %}{{ '<' + m.content|upper }}{% endfor %}");
  const auto work = [&] { EXPECT_EQ(shared.render(std::vector<Message>(999, {"user", "a"})).text, times(999, "<A")); };
  std::thread other(work);
  work();
  other.join();
}

// The reasoning and the content, which must be what the deltas add up to.
std::pair<std::string, std::string> read_reply(const Tokenizer& tokenizer, std::string_view opening,
                                               std::string_view reply) {
  const EncodeOptions options{.add_bos = false, .parse_control = true};
  ReplyStream stream(tokenizer, {.tokens = tokenizer.encode(opening, options)});
  ReplyStream::Delta all;
  const auto add = [&](const ReplyStream::Delta& delta) {
    all = {all.reasoning + delta.reasoning, all.content + delta.content};
  };
  for (const Token token : tokenizer.encode(reply, options)) add(stream.push(token));
  add(stream.finish());
  EXPECT_THAT(all, FieldsAre(stream.message().reasoning, stream.message().content));
  return {all.reasoning, all.content};
}

TEST_F(Chat, KeepsReasoningApart) {
  EXPECT_THAT(read_reply(tokenizer_, "", "<think>\nr\n\né\n</think>\n\n a\n"), FieldsAre("r\n\né", " a\n"));
  EXPECT_THAT(read_reply(tokenizer_, "<think>\n", "r</think>a\xE2"), FieldsAre("r", "a\uFFFD"));
  EXPECT_THAT(read_reply(tokenizer_, "<think>\n\n</think>\n\n", "a <think>b</think>"),
              FieldsAre("", "a <think>b</think>"));
  EXPECT_THAT(read_reply(tokenizer_, "", "<|channel>thought\nr\n<channel|>a"), FieldsAre("r", "a"));
  EXPECT_THAT(read_reply(tokenizer_, "<|channel>thought\n", "r<channel|>a"), FieldsAre("r", "a"));
  EXPECT_THAT(read_reply(sentence_piece().build(), "", "b b"), FieldsAre("", "b b"));
}

TEST_F(Chat, FollowsTheChannelsOfGptOss) {
  draft_.add(TokenType::kControl, {"<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"});
  const Tokenizer tokenizer = draft_.build();
  EXPECT_THAT(read_reply(tokenizer, "<|start|>ab",
                         "<|channel|>analysis<|message|>r<|end|><|start|>assistant<|channel|>final<|message|>a"),
              FieldsAre("r", "a"));
  EXPECT_THAT(draft_.spell(tokenizer.end_tokens()), ElementsAre("<|im_end|>", "<|return|>", "<|call|>"));
}

}  // namespace
}  // namespace quern
