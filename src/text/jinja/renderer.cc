#include <span>

#include "quern/error.h"
#include "text/jinja/print.h"
#include "text/jinja/template.h"

namespace quern::jinja {
namespace {

using enum Syntax;
using Nodes = std::span<const Node* const>;

struct Scope {
  std::shared_ptr<Scope> outer;
  std::vector<std::pair<const char*, Value>> variables;
  bool was_read = false;

  Value* find(const char* name) {
    if (variables.size() > 16) spend(variables.size() / 16);
    for (auto& [key, value] : variables) {
      if (key == name) return &value;
    }
    return nullptr;
  }

  void set(const char* name, Value value) {
    Value* known = find(name);
    (known != nullptr ? *known : variables.emplace_back(name, Value()).second) = std::move(value);
  }
};

using ScopePointer = std::shared_ptr<Scope>;

ScopePointer inside(ScopePointer outer) {
  spend(2);
  return std::make_shared<Scope>(Scope{std::move(outer)});
}

enum class Flow { kOn, kBreak, kContinue };

class Renderer {
 public:
  explicit Renderer(const Mapping& variables) : variables_(variables) {}

  Text run(const Node& root) try { return captured(root, inside(nullptr)); } catch (const Error& error) {
    fail("line {}: {}", line_, error.what());
  }

 private:
  Text captured(const Node& block, const ScopePointer& scope) {
    Text output;
    execute_all(block, scope, output);
    return output;
  }

  Flow execute_all(const Node& block, const ScopePointer& scope, Text& output) {
    for (const Node* statement : block.children) {
      if (const Flow flow = execute(*statement, scope, output); flow != Flow::kOn) return flow;
    }
    return Flow::kOn;
  }

  Flow execute(const Node& node, const ScopePointer& scope, Text& output) {
    line_ = node.line;
    const Level level(depth_, kMaxDepth);
    spend(1);
    const Nodes children = node.children;
    switch (node.syntax) {
      case kPrint:
        print(evaluate(*children[0], scope), output);
        return Flow::kOn;
      case kSet:
        assign(*children[0], evaluate(*children[1], scope), *scope);
        return Flow::kOn;
      case kMacro:
        scope->set(node.name, macro(node, scope));
        return Flow::kOn;
      case kIf:
        for (size_t i = 0; i < children.size(); i += 2) {
          if (evaluate(*children[i], scope).is_true()) return execute_all(*children[i + 1], scope, output);
        }
        return Flow::kOn;
      case kFor:
        return loop(node, scope, output);
      case kBreak:
        return Flow::kBreak;
      case kContinue:
        return Flow::kContinue;
      default:
        return execute_all(node, node.syntax == kScope ? inside(scope) : scope, output);
    }
  }

  void assign(const Node& target, const Value& value, Scope& scope) {
    if (target.syntax == kVariable) return scope.set(target.name, value);
    if (target.syntax == kAttribute) {
      ++namespace_changes_;
      return variable(target.children[0]->name, scope).as_namespace().set(target.name, value);
    }
    const List items = value.items();
    if (items.size() != std::ssize(target.children))
      fail("{} values don't fill {} names", items.size(), target.children.size());
    spend(items.size());
    for (int64_t i = 0; i < items.size(); ++i) assign(*target.children[i], items[i], scope);
  }

  Flow loop(const Node& node, const ScopePointer& scope, Text& output) {
    const Node &target = *node.children[0], *condition = node.children[2], *otherwise = node.children[4];
    const Value items = evaluate(*node.children[1], scope);
    const auto test = [&](const Value& item) {
      const ScopePointer own = inside(scope);
      assign(target, item, *own);
      return evaluate(*condition, own).is_true();
    };
    const auto state = std::make_shared<Loop>(items.items(), condition != nullptr ? Loop::Test(test) : nullptr);
    const Value variable = Value::loop(state, items);
    const ScopePointer pass = inside(scope);
    bool is_empty = true;
    while (const std::optional<Value> item = state->next()) {
      spend(1);
      is_empty = false;
      *pass = {scope, std::move(pass->variables)};
      pass->variables.clear();
      pass->set(node.name, variable);
      assign(target, *item, *pass);
      const std::pair effects(output.size(), namespace_changes_);
      if (execute_all(*node.children[3], pass, output) == Flow::kBreak) break;
      // A pass that ignored its item and changed nothing would only repeat. Templates that do without `break` search
      // that way, back from each message, which would otherwise take quadratic time.
      if (condition == nullptr && !pass->was_read && effects == std::pair(output.size(), namespace_changes_)) break;
    }
    state->finish();
    return is_empty && otherwise != nullptr ? execute(*otherwise, scope, output) : Flow::kOn;
  }

  Value macro(const Node& node, const ScopePointer& scope) {
    return Value::function([this, &node, home = std::weak_ptr(scope)](const Arguments& arguments) -> Value {
      const ScopePointer own = inside(home.lock());
      if (!own->outer) fail("the macro '{}' is called outside the block that defines it", node.name);
      const Nodes parameters = Nodes(node.children).subspan(1);
      if (arguments.positional.size() + arguments.named.size() > parameters.size()) {
        fail("the macro '{}' takes at most {} arguments", node.name, parameters.size());
      }
      for (size_t i = 0; i < parameters.size(); ++i) {
        const Node& parameter = *parameters[i];
        const Value missing = Value::undefined(parameter.name), given = arguments.get(i, parameter.name, missing);
        const bool takes_default =
            i >= arguments.positional.size() && given.is_same(missing) && parameter.children[0] != nullptr;
        spend(1);
        own->set(parameter.name, takes_default ? evaluate(*parameter.children[0], own) : given);
      }
      const int caller_line = line_;
      Text output = captured(*node.children[0], own);
      line_ = caller_line;
      return output;
    });
  }

  Value variable(const char* name, Scope& innermost) {
    int scopes = 0;
    for (Scope* scope = &innermost; scope != nullptr; scope = scope->outer.get()) {
      if (++scopes % 4 == 0) spend(1);
      if (const Value* value = scope->find(name)) {
        scope->was_read = true;
        return *value;
      }
    }
    if (const Value* value = variables_.find(name)) return *value;
    if (name != std::string_view("namespace")) return named(find_global(name), name);
    return Value::function(
        [this](const Arguments& fields) { return Value::name_space(namespaces_.emplace_back(mapping_of(fields))); });
  }

  static Value named(Value value, const char* name) {
    return value.is(Kind::kUndefined) ? Value::undefined(name) : std::move(value);
  }

  Value evaluate(const Node& node, const ScopePointer& scope) {
    const Level level(depth_, kMaxDepth);
    spend(1);
    switch (node.syntax) {
      case kConstant:
        return node.constant;
      case kVariable:
        return variable(node.name, *scope);
      case kList:
      case kTuple:
      case kMapping:
        return container(node, scope);
      case kConditional: {
        const Node* chosen = node.children[evaluate(*node.children[1], scope).is_true() ? 0 : 2];
        return chosen != nullptr ? evaluate(*chosen, scope) : Value();
      }
      case kCaptured:
        return captured(node, inside(scope));
      default:
        return apply(node, evaluate(*node.children[0], scope), scope);
    }
  }

  // The expressions that start with their first child's value.
  Value apply(const Node& node, Value first, const ScopePointer& scope) {
    const Nodes rest = Nodes(node.children).subspan(1);
    switch (node.syntax) {
      case kAttribute:
        return named(attribute_of(first, node.name), node.name);
      case kItem: {
        const Value& key = rest[0]->constant;
        return named(item_of(first, evaluate(*rest[0], scope)), key.is(Kind::kString) ? key.bytes().data() : "an item");
      }
      case kSlice: {
        const Arguments bounds = arguments(rest, scope);
        return slice_of(first, bounds.get(0), bounds.get(1), bounds.get(2));
      }
      case kCall:
        return first.call(arguments(rest, scope));
      case kBuiltin:
        if (node.builtin == nullptr) fail("the filter or test '{}' isn't supported", node.name);
        return node.builtin(first, arguments(rest, scope));
      case kNot:
        return Value::boolean(!first.is_true());
      case kNegative:
        return negated(first);
      case kAnd:
      case kOr:
        return first.is_true() == (node.syntax == kOr) ? first : evaluate(*rest[0], scope);
      case kComparison:
        for (const Node* link : rest) {
          Value next = evaluate(*link->children[1], scope);
          if (!link->apply(first, next).is_true()) return Value::boolean(false);
          first = std::move(next);
        }
        return Value::boolean(true);
      default:
        return node.apply(first, evaluate(*rest[0], scope));
    }
  }

  Value container(const Node& node, const ScopePointer& scope) {
    List items;
    for (const Node* child : node.children) items.push(evaluate(*child, scope));
    if (node.syntax != kMapping) return {items, node.syntax == kList ? Kind::kList : Kind::kTuple};
    Mapping mapping;
    for (int64_t i = 0; i < items.size(); i += 2) mapping.set(items[i], items[i + 1]);
    return mapping;
  }

  Arguments arguments(Nodes nodes, const ScopePointer& scope) {
    Arguments given;
    for (const Node* node : nodes) {
      if (node->syntax == kNamed) {
        given.named.emplace_back(node->name, evaluate(*node->children[0], scope));
      } else {
        given.positional.push_back(evaluate(*node, scope));
      }
    }
    return given;
  }

  const Mapping& variables_;
  std::deque<Mapping> namespaces_;
  uint64_t namespace_changes_ = 0;
  int depth_ = 0;
  int line_ = 1;
};

}  // namespace

Text Template::render(const Mapping& variables) const { return Renderer(variables).run(*root_); }

}  // namespace quern::jinja
