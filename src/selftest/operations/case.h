// One seeded call of an operation, on a device and on the reference.
//
// A test makes its arrays, runs a call over them, and says how near the results must be. The case lays each array out
// at random between guard bytes, while the reference gets dense copies in double precision.
#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "backends/reference/elements.h"
#include "selftest/noise.h"
#include "selftest/operations/layout.h"
#include "selftest/operations/rig.h"

namespace quern::test {

using reference::Vector;

struct Failure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A number for each element, which it takes by its place in a dense tensor.
using PerElement = std::function<double(int64_t)>;

enum class Role {
  kInput,         // may be laid out with strides of 0, which makes some of its values equal
  kRowsInput,     // the same, but not along a row, where that would make the roundings of a sum's terms alike
  kOrderedInput,  // keeps all its values
  kOutput,
  kUpdated,
  kOpaque,  // bytes that only the device understands
};

struct Array {
  std::string name;
  Role role;
  Shape shape;  // of elements, or of blocks
  Layout layout;
  int element_bytes;
  std::vector<std::byte> image;  // of the device's memory before a call
  Workbench::Memory memory;
  int64_t near_bytes;            // the rest of the image lies Rig::kFar further on
  std::vector<std::byte> dense;  // the reference's memory

  Tensor on_device, on_reference;
  Vector given, expected, actual;  // before the call, and after it on each side
};

struct BlockArray {
  Blocks on_device, on_host, on_reference;
};

// The device or the reference, which gives its own view of each array.
struct Side {
  bool is_reference;
  Stream stream;

  Tensor operator()(const Array& array) const { return is_reference ? array.on_reference : array.on_device; }
  std::optional<ConstTensor> operator()(const Array* array) const {
    return array != nullptr ? std::optional<ConstTensor>((*this)(*array)) : std::nullopt;
  }
  Blocks operator()(const BlockArray& blocks) const { return is_reference ? blocks.on_reference : blocks.on_device; }
};
using Call = std::function<void(const Side&)>;

class Case {
 public:
  // The test's name and the number decide everything in the case.
  Case(Rig& rig, std::string_view test, uint64_t number);

  [[nodiscard]] Rig& rig() const { return rig_; }
  [[nodiscard]] Device device() const { return rig_.device(); }
  [[nodiscard]] Workbench& workbench() const { return rig_.workbench(); }
  [[nodiscard]] uint64_t number() const { return number_; }
  // Successive cases take the choices in turn. Tests start at different ones, so that a few cases of each cover all.
  template <class T>
  [[nodiscard]] T in_turn(std::initializer_list<T> choices) const {
    return choices.begin()[(first_turn_ + number_) % choices.size()];
  }
  void set_style(Style style) { style_ = style; }
  // In half of the cases, all arrays have the same one.
  DataType float_type() { return common_type_ ? *common_type_ : random.float_type(); }
  PerElement normal(double mean = 0, double deviation = 1);

  // Values are rounded to the type.
  Array& array(std::string name, Role role, DataType type, const Shape& shape, const PerElement& value);
  Array& input(std::string name, const Shape& shape, const PerElement& value);
  Array& ids(std::string name, const Shape& shape, const PerElement& value);
  Array& output(std::string name, DataType type, const Shape& shape);
  // An input and an output of one shape, which now and then are one array.
  std::pair<Array&, Array&> input_and_output(const Shape& shape, const PerElement& value);
  // Poisoned before each call. In the far style, Rig::kFar bytes of the device's memory come before it.
  Array& opaque(std::string name, size_t device_bytes, size_t reference_bytes);
  // `bytes` has the blocks side by side.
  BlockArray blocks(std::string name, Format format, const Shape& shape, std::span<const std::byte> bytes);
  // These give the device other values than the reference: one, or each as a function of the reference's.
  void renumber(Array& array, const std::function<double(double)>& on_device);
  void spoil(Array& array, int64_t element, double value);
  void note(const std::string& text) { description_ += text + '\n'; }

  // The device runs the call twice over different poison: with other threads, or as a graph. Throws Failure unless it
  // gives the same bits, and writes nothing but its outputs.
  void run(const Call& call);
  // For spoilt ids. The host must refuse them before it writes anything. A GPU runs as usual, and this is then true.
  bool run_spoilt(const Call& call);

  // Each result must be the rounding of a number within `slack` of the reference's.
  void expect_near(const Array& out, const PerElement& slack);
  void expect_exact(const Array& out);
  // For errors that are sums of many independent roundings, and have at most this deviation.
  void expect_noise(const Array& out, const PerElement& deviation);

  [[nodiscard]] const std::string& description() const { return description_; }
  // The most that any result took.
  [[nodiscard]] double share_of_tolerance() const { return share_of_tolerance_; }

  Random random;

 private:
  Array& place(std::string name, Role role, const Shape& shape, Element element);

  void upload(const Array& array) const;
  void upload(std::byte poison);
  [[nodiscard]] std::vector<std::byte> download(const Array& array) const;
  void collect(Array& array, bool is_repeat);
  // Gives the root mean square of the shares of their slack that the results took.
  double compare(const Array& out, const PerElement& slack);

  Rig& rig_;
  uint64_t number_, first_turn_;
  Style style_;
  std::optional<DataType> common_type_;
  std::deque<Array> arrays_;
  std::string description_;
  double share_of_tolerance_ = 0;
  int64_t expanse_used_ = 0;
};

}  // namespace quern::test
