#include <algorithm>
#include <charconv>
#include <cstdlib>

#include "text/jinja/lexer.h"
#include "text/jinja/template.h"

namespace quern::jinja {

class Parser {
 public:
  Parser(std::string_view source, Template& parsed) : lexemes_(lex(source)), parsed_(parsed) {}

  const Node* run() {
    const Node* root = block(Syntax::kBlock, {});
    if (!is(Type::kEnd)) unexpected();
    return root;
  }

 private:
  using Type = Lexeme::Type;
  using Words = std::initializer_list<std::string_view>;
  using enum Syntax;

  [[nodiscard]] const Lexeme& peek(size_t ahead = 0) const {
    return lexemes_[std::min(next_ + ahead, lexemes_.size() - 1)];
  }
  [[nodiscard]] bool is(Type type) const { return peek().type == type; }
  [[nodiscard]] bool is(std::string_view word, size_t ahead = 0) const {
    return (peek(ahead).type == Type::kName || peek(ahead).type == Type::kSymbol) && peek(ahead).text == word;
  }
  [[nodiscard]] bool is_any(Words words, size_t ahead = 0) const {
    return std::any_of(words.begin(), words.end(), [&](std::string_view word) { return is(word, ahead); });
  }
  [[noreturn]] void unexpected(std::string_view wanted = "something else") const {
    fail("line {}: expected {}, not '{:.40}'", peek().line, wanted, peek().text);
  }

  const std::string& take() { return lexemes_[next_++].text; }
  bool accept(std::string_view word) {
    if (!is(word)) return false;
    ++next_;
    return true;
  }
  void expect(std::string_view word) {
    if (!accept(word)) unexpected(word);
  }
  const char* interned(const std::string& name) { return parsed_.names_.insert(name).first->c_str(); }
  const char* name() {
    if (!is(Type::kName)) unexpected("a name");
    return interned(take());
  }

  Node* node(Syntax syntax, std::initializer_list<const Node*> children = {}, const char* name = nullptr) {
    return &parsed_.nodes_.emplace_back(Node{syntax, peek().line, name, children});
  }
  const Node* constant(Value value) {
    Node* made = node(kConstant);
    made->constant = std::move(value);
    return made;
  }

  // Statements, up to and with the opening of a tag that starts with one of `ends`.
  Node* block(Syntax syntax, Words ends) {
    const Level level(depth_, kMaxNesting);
    Node* made = node(syntax);
    while (!is(Type::kEnd)) {
      if (is(Type::kData)) {
        made->children.push_back(node(kPrint, {constant(Text(take()))}));
      } else if (accept("{{")) {
        made->children.push_back(node(kPrint, {tuple(&Parser::expression)}));
        expect("}}");
      } else {
        expect("{%");
        if (is_any(ends)) return made;
        made->children.push_back(statement());
        expect("%}");
      }
    }
    if (ends.size() > 0) fail("line {}: the block has no {}", made->line, *ends.begin());
    return made;
  }

  Node* body(Syntax syntax, Words ends) {
    accept(":");
    expect("%}");
    return block(syntax, ends);
  }

  // A body with one end, which no `break` leaves.
  Node* closed_body(Syntax syntax, std::string_view end) {
    const bool was_in_loop = std::exchange(is_in_loop_, false);
    Node* made = body(syntax, {end});
    is_in_loop_ = was_in_loop;
    expect(end);
    return made;
  }

  const Node* statement() {
    if (accept("if")) return if_statement();
    if (accept("for")) return for_statement();
    if (accept("set")) return set_statement();
    if (accept("macro")) return macro();
    if (accept("with")) return with_statement();
    if (accept("generation")) return closed_body(kScope, "endgeneration");
    if (accept("filter")) return node(kPrint, {filtered_body(/*has_bar=*/false, "endfilter")});
    if (is_in_loop_ && is_any({"break", "continue"})) return node(take() == "break" ? kBreak : kContinue);
    fail("line {}: the statement '{:.40}' is out of place or isn't supported", peek().line, peek().text);
  }

  const Node* if_statement() {
    Node* made = node(kIf);
    do {
      made->children.push_back(tuple(&Parser::disjunction));
      made->children.push_back(body(kBlock, {"endif", "elif", "else"}));
    } while (accept("elif"));
    if (accept("else")) {
      made->children.push_back(constant(Value::boolean(true)));
      made->children.push_back(body(kBlock, {"endif"}));
    }
    expect("endif");
    return made;
  }

  const Node* for_statement() {
    Node* made = node(kFor, {tuple(&Parser::target)}, interned("loop"));
    expect("in");
    made->children.push_back(tuple(&Parser::disjunction));
    made->children.push_back(accept("if") ? expression() : nullptr);
    const bool was_in_loop = std::exchange(is_in_loop_, true);
    made->children.push_back(body(kBlock, {"endfor", "else"}));
    is_in_loop_ = was_in_loop;
    made->children.push_back(accept("else") ? body(kScope, {"endfor"}) : nullptr);
    expect("endfor");
    return made;
  }

  const Node* set_statement() {
    Node* made = node(kSet, {tuple(&Parser::target)});
    made->children.push_back(accept("=") ? tuple(&Parser::expression) : filtered_body(/*has_bar=*/true, "endset"));
    return made;
  }

  const Node* with_statement() {
    Node *targets = node(kTuple), *values = node(kTuple);
    while (!is("%}")) {
      if (!targets->children.empty()) expect(",");
      targets->children.push_back(target());
      expect("=");
      values->children.push_back(expression());
    }
    const Node* made = node(kScope, {node(kSet, {targets, values}), body(kBlock, {"endwith"})});
    expect("endwith");
    return made;
  }

  // The filters come before the body whose output they take.
  const Node* filtered_body(bool has_bar, std::string_view end) {
    Node* captured = node(kCaptured);
    const Node* value = has_bar ? captured : builtin(find_filter, captured);
    while (accept("|")) value = builtin(find_filter, value);
    captured->children.push_back(closed_body(kBlock, end));
    return value;
  }

  const Node* macro() {
    Node* made = node(kMacro, {nullptr}, name());
    expect("(");
    while (has_item(")", made->children.size() == 1)) {
      Node* parameter = node(kNamed, {nullptr}, name());
      if (accept("=")) parameter->children[0] = expression();
      made->children.push_back(parameter);
    }
    const Node* statements = closed_body(kBlock, "endmacro");
    made->children[0] = statements;
    return made;
  }

  const Node* target() {
    const Level level(depth_, kMaxNesting);
    if (accept("(")) {
      const Node* inner = tuple(&Parser::target);
      expect(")");
      return inner;
    }
    const Node* variable = node(kVariable, {}, name());
    return accept(".") ? node(kAttribute, {variable}, name()) : variable;
  }

  // Takes the comma before an item, or else the closing.
  bool has_item(std::string_view closing, bool is_first) {
    if (!is_first && !is(closing)) expect(",");
    return !accept(closing);
  }

  // One item, or several with commas.
  const Node* tuple(const Node* (Parser::*item)()) {
    const Node* first = (this->*item)();
    if (!is(",")) return first;
    Node* made = node(kTuple, {first});
    while (accept(",") && !is_any({")", "%}", "}}", "in"})) made->children.push_back((this->*item)());
    return made;
  }

  const Node* expression() {
    const Level level(depth_, kMaxNesting);
    const Node* value = disjunction();
    while (accept("if")) value = node(kConditional, {value, disjunction(), accept("else") ? expression() : nullptr});
    return value;
  }

  const Node* disjunction() {
    const Node* left = conjunction();
    while (accept("or")) left = node(kOr, {left, conjunction()});
    return left;
  }

  const Node* conjunction() {
    const Node* left = negation();
    while (accept("and")) left = node(kAnd, {left, negation()});
    return left;
  }

  const Node* negation() {
    if (!accept("not")) return comparison();
    const Level level(depth_, kMaxNesting);
    return node(kNot, {negation()});
  }

  const Node* operation(const Node* left, std::string_view symbol, size_t right_rank) {
    Node* made = node(kOperator, {left, arithmetic(right_rank)});
    made->apply = find_operator(symbol);
    return made;
  }

  const Node* comparison() {
    const Node* first = arithmetic(0);
    Node* chain = nullptr;
    while (is_any({"==", "!=", "<", "<=", ">", ">=", "in"}) || (is("not") && is("in", 1))) {
      if (chain == nullptr) chain = node(kComparison, {first});
      const std::string symbol = accept("not") ? "not " + take() : take();
      chain->children.push_back(operation(nullptr, symbol, 0));
    }
    return chain != nullptr ? chain : first;
  }

  // Operators of a higher rank bind tighter.
  const Node* arithmetic(size_t rank) {
    static const std::vector<std::vector<std::string_view>> ranks = {{"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"}};
    if (rank == ranks.size()) return filtered(unary());
    const Node* left = arithmetic(rank + 1);
    while (std::any_of(ranks[rank].begin(), ranks[rank].end(), [&](std::string_view symbol) { return is(symbol); })) {
      left = operation(left, take(), rank + 1);
    }
    return left;
  }

  const Node* unary() {
    if (!is_any({"-", "+"})) return postfixed(primary());
    const Level level(depth_, kMaxNesting);
    const bool is_minus = take() == "-";
    const Node* negative = node(kNegative, {unary()});
    return is_minus ? negative : node(kNegative, {negative});
  }

  const Node* filtered(const Node* value) {
    while (is_any({"|", "is", "("}))
      value = accept("|") ? builtin(find_filter, value) : accept("is") ? test(value) : call(value);
    return value;
  }

  Node* builtin(Builtin (*finder)(std::string_view), const Node* subject) {
    Node* made = node(kBuiltin, {subject}, name());
    made->builtin = finder(made->name);
    if (is("(")) add_arguments(*made);
    return made;
  }

  const Node* test(const Node* subject) {
    const Level level(depth_, kMaxNesting);
    const bool is_negated = accept("not"), has_parentheses = is("(", 1);
    Node* made = builtin(find_test, subject);
    const bool starts_a_value = is(Type::kSymbol) ? is_any({"[", "{"}) : !is_any({"else", "or", "and"});
    if (!has_parentheses && starts_a_value) made->children.push_back(postfixed(primary()));
    return is_negated ? node(kNot, {made}) : made;
  }

  const Node* call(const Node* function) {
    Node* made = node(kCall, {function});
    add_arguments(*made);
    return made;
  }

  void add_arguments(Node& made) {
    expect("(");
    while (has_item(")", made.children.size() == 1)) {
      const char* keyword = is("=", 1) ? name() : nullptr;
      if (keyword != nullptr) expect("=");
      const Node* value = expression();
      made.children.push_back(keyword != nullptr ? node(kNamed, {value}, keyword) : value);
    }
  }

  const Node* postfixed(const Node* value) {
    while (is_any({".", "[", "("})) {
      if (accept(".")) {
        value = is(Type::kInteger) ? node(kItem, {value, primary()}) : node(kAttribute, {value}, name());
      } else {
        value = accept("[") ? subscript(value) : call(value);
      }
    }
    return value;
  }

  const Node* subscript(const Node* subject) {
    const auto bound = [&] { return is_any({":", "]"}) ? constant(Value::none()) : expression(); };
    Node* made = node(kItem, {subject, bound()});
    if (accept(":")) {
      made->syntax = kSlice;
      made->children.push_back(bound());
      accept(":");
      made->children.push_back(bound());
    }
    expect("]");
    return made;
  }

  const Node* primary() {
    if (is(Type::kString)) {
      Text text;
      while (is(Type::kString)) text.append(take());
      return constant(std::move(text));
    }
    if (is(Type::kFloat)) return constant(Value::real(std::strtod(take().c_str(), nullptr)));
    if (is(Type::kInteger)) {
      int64_t number = 0;
      const std::string_view digits = peek().text;
      if (std::from_chars(digits.begin(), digits.end(), number).ec != std::errc()) unexpected("an integer of 64 bits");
      take();
      return constant(Value::integer(number));
    }
    if (accept("true") || accept("True")) return constant(Value::boolean(true));
    if (accept("false") || accept("False")) return constant(Value::boolean(false));
    if (accept("none") || accept("None")) return constant(Value::none());
    if (is(Type::kName)) return node(kVariable, {}, name());
    if (accept("(")) {
      const Node* inner = is(")") ? node(kTuple) : tuple(&Parser::expression);
      expect(")");
      return inner;
    }
    if (!is_any({"[", "{"})) unexpected("a value");
    return container();
  }

  const Node* container() {
    const bool is_list = take() == "[";
    Node* made = node(is_list ? kList : kMapping);
    while (has_item(is_list ? "]" : "}", made->children.empty())) {
      made->children.push_back(expression());
      if (is_list) continue;
      expect(":");
      made->children.push_back(expression());
    }
    return made;
  }

  std::vector<Lexeme> lexemes_;
  size_t next_ = 0;
  Template& parsed_;
  int depth_ = 0;
  bool is_in_loop_ = false;
};

Template::Template(std::string_view source) {
  start_budget(/*input_bytes=*/0);
  root_ = Parser(source, *this).run();
}

}  // namespace quern::jinja
