#include "text/jinja/read_json.h"

#include <nlohmann/json.hpp>

#include "quern/error.h"

namespace quern::jinja {
namespace {

// Takes the events of nlohmann's parser. Its own ordered objects would take quadratic time to fill.
class Builder {
 public:
  bool null() { return add(Value::none()); }
  bool boolean(bool value) { return add(Value::boolean(value)); }
  bool number_integer(int64_t value) { return add(Value::integer(value)); }
  bool number_unsigned(uint64_t value) {
    if (value > INT64_MAX) return number_float(static_cast<double>(value), std::to_string(value));
    return number_integer(static_cast<int64_t>(value));
  }
  bool number_float(double value, const std::string& digits) {
    return add(digits.find_first_of(".eE") == std::string::npos ? Value::big_integer(value, digits)
                                                                : Value::real(value));
  }
  bool string(const std::string& text) { return add(Text(text, Origin::kMessage)); }
  bool key(const std::string& text) { return string(text); }
  static bool binary(const nlohmann::json::binary_t& /*bytes*/) { return false; }

  bool start_array(size_t /*size*/) {
    if (open_.size() > kMaxLevels) fail("it nests deeper than the limit of {} levels", kMaxLevels);
    open_.emplace_back();
    return true;
  }
  bool end_array() { return add(close()); }

  bool start_object(size_t size) { return start_array(size); }
  bool end_object() {
    const List alternating = close();
    Mapping mapping;
    for (int64_t i = 0; i < alternating.size(); i += 2) mapping.set(alternating[i], alternating[i + 1]);
    return add(std::move(mapping));
  }

  static bool parse_error(size_t /*position*/, const std::string& /*token*/, const std::exception& error) {
    const std::string_view message = error.what();
    fail("{:.300}", message.substr(message.find("] ") + 2));
  }

  Value result() { return close()[0]; }

 private:
  static constexpr size_t kMaxLevels = 64;

  bool add(Value value) {
    open_.back().push(std::move(value));
    return true;
  }

  List close() {
    List items = std::move(open_.back());
    open_.pop_back();
    return items;
  }

  std::vector<List> open_{1};
};

}  // namespace

Value read_json(std::string_view text, std::string_view what) try {
  Builder builder;
  nlohmann::json::sax_parse(text.begin(), text.end(), &builder);
  return builder.result();
} catch (const Error& error) {
  fail("can't read {} as JSON: {}", what, error.what());
}

}  // namespace quern::jinja
