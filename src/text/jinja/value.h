// A template's values, which behave as Python's do. Only namespaces and loops change after they are made.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <unordered_map>

#include "text/jinja/text.h"

namespace quern::jinja {

class List;
class Mapping;
class Loop;
struct Arguments;

enum class Kind : uint8_t {
  kUndefined,
  kNone,
  kBoolean,
  kInteger,
  kFloat,
  kString,
  kList,
  kTuple,
  kGenerator,  // what filters such as `select` give: always true, and without a length
  kMapping,
  kNamespace,
  kLoop,
  kFunction,
};

class Value {
 public:
  using Function = std::function<Value(const Arguments&)>;

  Value();  // undefined
  Value(const Value& other);
  Value(Value&& other) noexcept;
  Value& operator=(const Value& other);
  Value& operator=(Value&& other) noexcept;
  ~Value();

  Value(Text text);
  Value(List items, Kind kind = Kind::kList);
  Value(Mapping mapping);
  // `name` is for messages, and outlives the value.
  static Value undefined(const char* name);
  static Value none();
  static Value boolean(bool value);
  static Value integer(int64_t value);
  static Value real(double value);
  // Past 64 bits. It is printed as it was written, and is a float otherwise.
  static Value big_integer(double value, std::string_view digits);
  // Jinja's safe string, to which `+` adds others HTML-escaped.
  static Value markup(Text text);
  // The renderer owns namespaces, so that they can't keep each other alive.
  static Value name_space(Mapping& fields);
  static Value loop(std::shared_ptr<Loop> state, const Value& items);
  static Value function(Function call, const Value& captured = {});

  [[nodiscard]] Kind kind() const { return kind_; }
  [[nodiscard]] bool is(Kind kind) const { return kind_ == kind; }
  [[nodiscard]] bool is_whole() const { return is(Kind::kBoolean) || is(Kind::kInteger); }
  [[nodiscard]] bool is_number() const { return is_whole() || is(Kind::kFloat); }
  [[nodiscard]] bool is_array() const { return is(Kind::kList) || is(Kind::kTuple); }
  [[nodiscard]] bool is_absent() const { return is(Kind::kUndefined) || is(Kind::kNone); }
  [[nodiscard]] bool is_markup() const { return is(Kind::kString) && bits_ != 0; }
  [[nodiscard]] bool is_true() const;
  [[nodiscard]] bool is_same(const Value& other) const;
  // How many containers deep it is.
  [[nodiscard]] int nesting() const { return nesting_; }

  // These throw if it is of another kind.
  [[nodiscard]] int64_t as_integer() const;
  [[nodiscard]] double as_real() const;
  [[nodiscard]] const Text& as_text() const;
  [[nodiscard]] std::string_view bytes() const { return as_text().bytes(); }
  [[nodiscard]] const Mapping& as_mapping() const;
  [[nodiscard]] Mapping& as_namespace() const;
  [[nodiscard]] Loop& as_loop() const;
  // What a loop over it goes through.
  [[nodiscard]] List items() const;
  [[nodiscard]] Value call(const Arguments& arguments) const;
  // Null unless it is a big integer.
  [[nodiscard]] const Text* digits() const;

  [[noreturn]] void fail_as_not(std::string_view wanted) const;

 private:
  Value(Kind kind, int64_t bits, std::shared_ptr<void> object = {}, int nesting = 0);
  template <class Object>
  Object& object(Kind kind, std::string_view wanted) const;

  Kind kind_ = Kind::kUndefined;
  uint8_t nesting_ = 0;
  int64_t bits_ = 0;
  std::shared_ptr<void> object_;
};

// Evenly spaced positions of shared items, or those numbers themselves. So a slice or a range costs nothing.
class List {
 public:
  List() = default;
  static List range(int64_t start, int64_t step, int64_t size);

  [[nodiscard]] int64_t size() const { return size_; }
  [[nodiscard]] Value operator[](int64_t index) const;
  [[nodiscard]] List slice(int64_t start, int64_t step, int64_t size) const;
  [[nodiscard]] int nesting() const { return nesting_; }
  // Only for a list that is being built, and has no copy yet.
  void push(Value item);

  struct Iterator {
    const List* list;
    int64_t index;
    Value operator*() const;
    void operator++() { ++index; }
    bool operator==(const Iterator&) const = default;
  };
  [[nodiscard]] Iterator begin() const { return {this, 0}; }
  [[nodiscard]] Iterator end() const { return {this, size_}; }

 private:
  struct Storage;
  std::shared_ptr<Storage> storage_;  // null for a range
  int64_t start_ = 0, step_ = 1, size_ = 0;
  int nesting_ = 0;
};

Value pair_of(Value first, Value second);

// In the order of insertion.
class Mapping {
 public:
  struct Entry {
    Value key, value;
  };

  [[nodiscard]] const std::vector<Entry>& entries() const { return entries_; }
  // Null if there is none.
  [[nodiscard]] const Value* find(const Value& key) const;
  [[nodiscard]] const Value* find(std::string_view key) const;
  void set(const Value& key, Value value);
  void set(std::string_view key, Value value);
  [[nodiscard]] List keys() const;
  [[nodiscard]] List pairs() const;

 private:
  static constexpr size_t kMostUnindexed = 8;

  [[nodiscard]] size_t position(const Value& key) const;
  [[nodiscard]] size_t position(std::string_view key) const;

  std::vector<Entry> entries_;
  std::unordered_map<std::string_view, size_t> index_;  // of the strings among the keys past the first few
  Held held_{sizeof(Mapping)};
};

struct Arguments {
  std::vector<Value> positional;
  std::vector<std::pair<std::string_view, Value>> named;

  // By position or else by name.
  [[nodiscard]] Value get(size_t position, std::string_view name = {}, const Value& fallback = {}) const;
  [[nodiscard]] Arguments without_first(size_t count) const;
};

// The variable `loop`. Like Jinja's, it tests an item only once it needs it, since the test may read a namespace.
class Loop {
 public:
  using Test = std::function<bool(const Value&)>;

  Loop(List items, Test test);

  // Moves to the next item, or gives nothing at the end.
  std::optional<Value> next();
  Value attribute(std::string_view name);
  // The test doesn't outlive the statement, though a namespace may keep the loop.
  void finish();

 private:
  bool has(int64_t index);

  List untested_, items_;
  Test test_;
  int64_t tested_ = 0, index_ = -1;
};

bool operator==(const Value& left, const Value& right);
// Throws if the two have no order.
bool operator<(const Value& left, const Value& right);

}  // namespace quern::jinja
