// Jinja, as transformers sets it up for chat templates.
#pragma once

#include <deque>
#include <unordered_set>

#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"

namespace quern::jinja {

// Each with its name, where it has one, and its children. Those in brackets may be null.
enum class Syntax : uint8_t {
  kConstant,
  kVariable,     // name
  kList,         // items...
  kTuple,        // items...
  kMapping,      // key, value, ...
  kAttribute,    // name: subject
  kItem,         // subject, key
  kSlice,        // subject, start, stop, step
  kCall,         // function, arguments...
  kBuiltin,      // name of a filter or a test: subject, arguments...
  kNamed,        // name of an argument or a parameter: [value]
  kNot,          // operand
  kNegative,     // operand
  kAnd,          // left, right
  kOr,           // left, right
  kOperator,     // left, right
  kComparison,   // first, a kOperator of null and the next operand, ...
  kConditional,  // value, condition, [otherwise]
  kCaptured,     // statements..., whose output is its value

  kPrint,  // value
  kBlock,  // statements...
  kScope,  // statements..., with variables of their own
  kIf,     // condition, block, ...
  kFor,    // name of `loop`: target, items, [condition], block, [block for no items]
  kSet,    // target, value
  kMacro,  // name: block, parameters...
  kBreak,
  kContinue,
};

struct Node {
  Syntax syntax;
  int line;
  const char* name = nullptr;  // equal names are one pointer
  std::vector<const Node*> children;
  Value constant;
  Operator apply = nullptr;
  Builtin builtin = nullptr;  // null if unknown, which is an error only once it is reached
};

// Any number of threads may render one.
class Template {
 public:
  // Throws, naming the line, if the source is wrong or holds a statement that isn't supported.
  explicit Template(std::string_view source);
  Template(const Template&) = delete;
  Template& operator=(const Template&) = delete;

  // Spends the budget that the caller has started. An error names the line.
  [[nodiscard]] Text render(const Mapping& variables) const;

 private:
  friend class Parser;

  std::unordered_set<std::string> names_;
  std::deque<Node> nodes_;
  const Node* root_ = nullptr;
};

}  // namespace quern::jinja
