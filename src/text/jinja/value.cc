#include "text/jinja/value.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>

namespace quern::jinja {
namespace {

constexpr size_t kObjectBytes = 128;  // about what a shared object takes beside its contents

template <class Object>
std::shared_ptr<void> shared(Object object) {
  struct Counted {
    Object object;
    Held held;
  };
  spend(2);
  const auto counted = std::make_shared<Counted>(Counted{std::move(object), Held(kObjectBytes)});
  return {counted, &counted->object};
}

int nesting_of(const Mapping& mapping) {
  int nesting = 0;
  for (const auto& [key, value] : mapping.entries()) nesting = std::max({nesting, key.nesting(), value.nesting()});
  return nesting;
}

bool equal_mappings(const Mapping& left, const Mapping& right) {
  if (left.entries().size() != right.entries().size()) return false;
  return std::all_of(left.entries().begin(), left.entries().end(), [&](const Mapping::Entry& entry) {
    const Value* other = right.find(entry.key);
    return other != nullptr && *other == entry.value;
  });
}

int64_t equal_items(const List& left, const List& right) {
  int64_t count = 0;
  while (count < std::min(left.size(), right.size()) && left[count] == right[count]) ++count;
  return count;
}

}  // namespace

// Out of line, since inlining them all over would triple the time to compile.
Value::Value() = default;
Value::Value(const Value& other) = default;
Value::Value(Value&& other) noexcept = default;
Value& Value::operator=(const Value& other) = default;
Value& Value::operator=(Value&& other) noexcept = default;
Value::~Value() = default;

// Printing, comparing and freeing a value recurse as deep as it nests.
Value::Value(Kind kind, int64_t bits, std::shared_ptr<void> object, int nesting)
    : kind_(kind), nesting_(nesting), bits_(bits), object_(std::move(object)) {
  if (nesting > kMaxNesting) fail("a value nests deeper than the limit of {} levels", kMaxNesting);
}

Value::Value(Text text) : Value(Kind::kString, 0, shared(std::move(text))) {}
Value::Value(List items, Kind kind) : Value(kind, 0, nullptr, items.nesting() + 1) {
  object_ = shared(std::move(items));
}
Value::Value(Mapping mapping) : Value(Kind::kMapping, 0, nullptr, nesting_of(mapping) + 1) {
  object_ = shared(std::move(mapping));
}

Value Value::undefined(const char* name) {
  return {Kind::kUndefined, 0, {std::shared_ptr<void>(), const_cast<char*>(name)}};
}
Value Value::none() { return {Kind::kNone, 0}; }
Value Value::boolean(bool value) { return {Kind::kBoolean, value ? 1 : 0}; }
Value Value::integer(int64_t value) { return {Kind::kInteger, value}; }
Value Value::real(double value) { return {Kind::kFloat, std::bit_cast<int64_t>(value)}; }
Value Value::big_integer(double value, std::string_view digits) {
  return {Kind::kFloat, std::bit_cast<int64_t>(value), shared(Text(digits, Origin::kMessage))};
}
Value Value::markup(Text text) { return {Kind::kString, 1, shared(std::move(text))}; }
Value Value::name_space(Mapping& fields) { return {Kind::kNamespace, 0, {std::shared_ptr<void>(), &fields}}; }
Value Value::loop(std::shared_ptr<Loop> state, const Value& items) {
  return {Kind::kLoop, 0, std::move(state), items.nesting() + 1};
}
Value Value::function(Function call, const Value& captured) {
  return {Kind::kFunction, 0, shared(std::move(call)), captured.nesting() + 1};
}

bool Value::is_true() const {
  if (is_number()) return as_real() != 0;
  if (is(Kind::kString)) return as_text().size() != 0;
  if (is(Kind::kMapping)) return !as_mapping().entries().empty();
  return is_array() ? items().size() != 0 : !is_absent();
}

bool Value::is_same(const Value& other) const {
  return kind_ == other.kind_ && bits_ == other.bits_ && object_ == other.object_;
}

void Value::fail_as_not(std::string_view wanted) const {
  constexpr std::array kNames = {"an undefined value", "none",   "a boolean", "an integer",  "a float",
                                 "a string",           "a list", "a tuple",   "a generator", "a mapping",
                                 "a namespace",        "a loop", "a function"};
  if (is(Kind::kUndefined) && object_ != nullptr) fail("'{}' is undefined", static_cast<const char*>(object_.get()));
  fail("{} stands where {} is needed", kNames.at(static_cast<size_t>(kind_)), wanted);
}

template <class Object>
Object& Value::object(Kind kind, std::string_view wanted) const {
  if (!is(kind)) fail_as_not(wanted);
  return *static_cast<Object*>(object_.get());
}

int64_t Value::as_integer() const {
  if (!is_whole()) fail_as_not("an integer");
  return bits_;
}

double Value::as_real() const {
  if (!is_number()) fail_as_not("a number");
  return is_whole() ? static_cast<double>(bits_) : std::bit_cast<double>(bits_);
}

const Text& Value::as_text() const { return object<Text>(Kind::kString, "a string"); }
const Mapping& Value::as_mapping() const { return object<Mapping>(Kind::kMapping, "a mapping"); }
Mapping& Value::as_namespace() const { return object<Mapping>(Kind::kNamespace, "a namespace"); }
Loop& Value::as_loop() const { return object<Loop>(Kind::kLoop, "a loop"); }
Value Value::call(const Arguments& arguments) const {
  return object<Function>(Kind::kFunction, "a function")(arguments);
}
const Text* Value::digits() const { return is(Kind::kFloat) ? static_cast<const Text*>(object_.get()) : nullptr; }

List Value::items() const {
  if (is(Kind::kUndefined)) return {};
  if (is(Kind::kMapping)) return as_mapping().keys();
  if (!is(Kind::kString)) return object<List>(is_array() ? kind_ : Kind::kGenerator, "a list");
  List characters;
  for (size_t at = 0, end = 0; at < bytes().size(); at = end) {
    end += character_at(bytes(), at).length;
    characters.push(as_text().part(at, end));
  }
  return characters;
}

struct List::Storage {
  std::vector<Value> items;
  Held held;
};

List List::range(int64_t start, int64_t step, int64_t size) {
  List numbers;
  numbers.start_ = start;
  numbers.step_ = step;
  numbers.size_ = size;
  return numbers;
}

Value List::operator[](int64_t index) const {
  const int64_t position = start_ + index * step_;
  return storage_ ? storage_->items[position] : Value::integer(position);
}

Value List::Iterator::operator*() const {
  spend(1);
  return (*list)[index];
}

List List::slice(int64_t start, int64_t step, int64_t size) const {
  List part = range(size > 0 ? start_ + start * step_ : 0, size > 1 ? step_ * step : 1, size);
  part.storage_ = storage_;
  part.nesting_ = nesting_;
  return part;
}

void List::push(Value item) {
  if (!storage_) storage_ = std::make_shared<Storage>();
  spend(1);
  storage_->held.grow(2 * sizeof(Value));
  nesting_ = std::max(nesting_, item.nesting());
  storage_->items.push_back(std::move(item));
  ++size_;
}

Value pair_of(Value first, Value second) {
  List pair;
  pair.push(std::move(first));
  pair.push(std::move(second));
  return {std::move(pair), Kind::kTuple};
}

size_t Mapping::position(std::string_view key) const {
  spend_on_bytes(key.size());
  for (size_t i = 0; i < std::min(entries_.size(), kMostUnindexed); ++i) {
    if (entries_[i].key.is(Kind::kString) && entries_[i].key.bytes() == key) return i;
  }
  const auto found = index_.find(key);
  return found != index_.end() ? found->second : entries_.size();
}

size_t Mapping::position(const Value& key) const {
  if (key.is(Kind::kString)) return position(key.bytes());
  size_t i = 0;
  while (i < entries_.size() && entries_[i].key != key) ++i;
  return i;
}

const Value* Mapping::find(const Value& key) const {
  const size_t at = position(key);
  return at < entries_.size() ? &entries_[at].value : nullptr;
}

const Value* Mapping::find(std::string_view key) const {
  const size_t at = position(key);
  return at < entries_.size() ? &entries_[at].value : nullptr;
}

void Mapping::set(const Value& key, Value value) {
  const size_t at = position(key);
  if (at == entries_.size()) {
    held_.grow(2 * sizeof(Entry));
    entries_.push_back({key, {}});
    if (at >= kMostUnindexed && key.is(Kind::kString)) index_.emplace(key.bytes(), at);
  }
  entries_[at].value = std::move(value);
}

void Mapping::set(std::string_view key, Value value) {
  const size_t at = position(key);
  set(at < entries_.size() ? entries_[at].key : Text(key), std::move(value));
}

List Mapping::keys() const {
  List keys;
  for (const Entry& entry : entries_) keys.push(entry.key);
  return keys;
}

List Mapping::pairs() const {
  List pairs;
  for (const auto& [key, value] : entries_) pairs.push(pair_of(key, value));
  return pairs;
}

Value Arguments::get(size_t position, std::string_view name, const Value& fallback) const {
  if (position < positional.size()) return positional[position];
  spend(named.size());
  for (const auto& [key, value] : named) {
    if (key == name) return value;
  }
  return fallback;
}

Arguments Arguments::without_first(size_t count) const {
  spend(positional.size() + named.size());
  return {{positional.begin() + std::min(count, positional.size()), positional.end()}, named};
}

Loop::Loop(List items, Test test) : test_(std::move(test)) { (test_ ? untested_ : items_) = std::move(items); }

bool Loop::has(int64_t index) {
  while (index >= items_.size() && tested_ < untested_.size()) {
    const Value item = untested_[tested_++];
    if (test_(item)) items_.push(item);
  }
  return index >= 0 && index < items_.size();
}

std::optional<Value> Loop::next() {
  if (!has(index_ + 1)) return std::nullopt;
  return items_[++index_];
}

void Loop::finish() { untested_ = {}; }

Value Loop::attribute(std::string_view name) {
  if (name == "index0" || name == "index") return Value::integer(index_ + (name == "index" ? 1 : 0));
  if (name == "first") return Value::boolean(index_ == 0);
  if (name == "last") return Value::boolean(!has(index_ + 1));
  if (name == "previtem") return has(index_ - 1) ? items_[index_ - 1] : Value::undefined("previtem");
  if (name == "nextitem") return has(index_ + 1) ? items_[index_ + 1] : Value::undefined("nextitem");
  if (name == "depth0" || name == "depth") return Value::integer(name == "depth" ? 1 : 0);
  if (name == "cycle") {
    return Value::function([index = index_](const Arguments& arguments) {
      if (arguments.positional.empty()) fail("loop.cycle has nothing to cycle through");
      return arguments.positional[index % arguments.positional.size()];
    });
  }
  has(std::numeric_limits<int64_t>::max());
  if (name == "length") return Value::integer(items_.size());
  if (name == "revindex0" || name == "revindex")
    return Value::integer(items_.size() - index_ - (name == "revindex" ? 0 : 1));
  return {};
}

bool operator==(const Value& left, const Value& right) {
  spend(1);
  if (left.is_whole() && right.is_whole()) return left.as_integer() == right.as_integer();
  if (left.is_number() && right.is_number()) return left.as_real() == right.as_real();
  if (left.kind() != right.kind()) return false;
  if (left.is_absent() || left.is_same(right)) return true;
  if (left.is(Kind::kString)) {
    if (left.bytes().size() != right.bytes().size()) return false;
    spend_on_bytes(left.bytes().size());
    return left.bytes() == right.bytes();
  }
  if (left.is(Kind::kMapping)) return equal_mappings(left.as_mapping(), right.as_mapping());
  if (!left.is_array() || left.items().size() != right.items().size()) return false;
  return equal_items(left.items(), right.items()) == left.items().size();
}

bool operator<(const Value& left, const Value& right) {
  spend(1);
  if (left.is(Kind::kString)) {
    spend_on_bytes(std::min(left.bytes().size(), right.bytes().size()));
    return left.bytes() < right.bytes();
  }
  if (left.is_array() && left.kind() == right.kind()) {
    const List first = left.items(), second = right.items();
    const int64_t at = equal_items(first, second);
    return at < second.size() && (at == first.size() || first[at] < second[at]);
  }
  return left.is_whole() && right.is_whole() ? left.as_integer() < right.as_integer()
                                             : left.as_real() < right.as_real();
}

}  // namespace quern::jinja
