#include "selftest/operations/case.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

#include "backends/draw.h"
#include "quern/error.h"

namespace quern::test {
namespace {

using reference::is_integer;
using reference::load;
using reference::rounded;
using reference::store;

constexpr Device kReference{DeviceKind::kReference};
// A run of the first is a NaN in every float type and -1 as an id. A run of the second is a large finite number.
constexpr std::byte kNanByte{0xff};
constexpr std::byte kLargeByte{0x7b};

// One in 500 million normal errors is larger.
constexpr double kDeviationsAllowed = 6;
// Uniform errors, however they are correlated, stay under 1.73 deviations.
constexpr double kMeanDeviationsAllowed = 2;
constexpr int64_t kManyResults = 500;

uint64_t seed_of(std::string_view test, uint64_t number) {
  for (const char letter : test) number = scramble(number) + letter;
  return scramble(number);
}

const char* name_of(DataType type) {
  constexpr const char* kNames[] = {"F32", "F16", "BF16", "F64", "I16", "I32", "I64"};
  return kNames[static_cast<int>(type)];
}

std::string list_of(const Extents& numbers, int count) {
  return fmt::format("[{}]", fmt::join(numbers.begin(), numbers.begin() + count, ", "));
}

std::string element_name(const Array& array, int64_t i) {
  Extents index{};
  for (int dimension = array.shape.rank - 1; dimension >= 0; i /= array.shape[dimension--]) {
    index[dimension] = i % array.shape[dimension];
  }
  return array.name + list_of(index, array.shape.rank);
}

bool is_written(const Array& array) { return array.role >= Role::kOutput; }

// In bytes.
Extents device_strides(const Array& array) {
  Extents strides = array.layout.strides;
  if (array.near_bytes < array.layout.bytes) strides[0] += Rig::kFar;
  return strides;
}

// How much of a result's distance from the reference's its own rounding can't explain.
double excess(DataType type, double actual, double expected) {
  if (std::isinf(actual)) return 0;
  const double half_step = type == DataType::kF16    ? std::max(std::abs(actual) * 0x1p-11, 0x1p-25)
                           : type == DataType::kBF16 ? std::abs(actual) * 0x1p-8
                                                     : std::abs(actual) * kUnitError;
  return std::max(std::abs(actual - expected) - half_step, 0.0);
}

}  // namespace

Case::Case(Rig& rig, std::string_view test, uint64_t number)
    : random(seed_of(test, number)),
      rig_(rig),
      number_(number),
      first_turn_(seed_of(test, 0) >> 32),
      style_(random.pick({Style::kDense, Style::kDense, Style::kAligned, Style::kAny, Style::kAny})) {
  if (random.one_in(2)) common_type_ = random.float_type();
}

PerElement Case::normal(double mean, double deviation) {
  return [this, mean, deviation](int64_t) { return mean + deviation * random.normal(); };
}

Array& Case::place(std::string name, Role role, const Shape& shape, Element element) {
  const int may_broadcast = role == Role::kInput ? shape.rank : role == Role::kRowsInput ? shape.rank - 1 : 0;
  const Layout layout = lay_out(random, role == Role::kOpaque ? Style::kDense : style_, shape, element, may_broadcast);
  Array& array = arrays_.emplace_back(Array{std::move(name), role, shape, layout, element.bytes});
  array.image.assign(layout.bytes, kNanByte);
  array.near_bytes = layout.bytes;
  const bool is_cut = shape.rank > 0 && shape[0] == 2;
  if (style_ != Style::kFar || !(is_cut || role == Role::kOpaque)) {
    array.memory = workbench().allocate(layout.bytes);
    return array;
  }
  array.memory = {rig_.expanse() + expanse_used_ + (is_cut ? 0 : Rig::kFar), [](std::byte*) {}};
  expanse_used_ += layout.bytes + -layout.bytes % 256 + 256;
  if (expanse_used_ > Rig::kRoomAfterFar) throw Failure("the case is too large for the far style");
  if (is_cut) array.near_bytes = layout.origin + layout.strides[0];
  return array;
}

Array& Case::array(std::string name, Role role, DataType type, const Shape& shape, const PerElement& value) {
  const int size = size_of(type);
  Array& array = place(std::move(name), role, shape, {size, size});
  const Layout& layout = array.layout;
  const DataType wide = is_integer(type) ? DataType::kI64 : DataType::kF64;
  array.dense.resize(shape.elements() * size_of(wide));
  array.on_reference = {array.dense.data(), wide, shape, kReference};
  array.on_device = {shape.elements() == 0 ? nullptr : array.memory.get() + layout.origin, type, shape, device()};
  for (int i = 0; i < shape.rank; ++i) array.on_device.strides[i] = device_strides(array)[i] / size;
  note(fmt::format("{}: {} {}, strides {}, {} bytes past a multiple of 64", array.name, name_of(type),
                   list_of(shape.sizes, shape.rank), list_of(array.on_device.strides, shape.rank), layout.origin % 64));
  if (role == Role::kOutput) return array;

  array.given.resize(shape.elements());
  for_each_element(shape, layout, [&](int64_t i, int64_t at) { store(type, &array.image[at], value(i)); });
  for_each_element(shape, layout, [&](int64_t i, int64_t at) {
    array.given[i] = load(type, &array.image[at]);
    store(wide, &array.dense[i * size_of(wide)], array.given[i]);
  });
  return array;
}

Array& Case::input(std::string name, const Shape& shape, const PerElement& value) {
  return array(std::move(name), Role::kInput, float_type(), shape, value);
}

Array& Case::ids(std::string name, const Shape& shape, const PerElement& value) {
  return array(std::move(name), Role::kOrderedInput, random.id_type(), shape, value);
}

Array& Case::output(std::string name, DataType type, const Shape& shape) {
  return array(std::move(name), Role::kOutput, type, shape, {});
}

std::pair<Array&, Array&> Case::input_and_output(const Shape& shape, const PerElement& value) {
  if (random.one_in(4)) {
    Array& both = array("x and out", Role::kUpdated, float_type(), shape, value);
    return {both, both};
  }
  Array& x = input("x", shape, value);
  return {x, output("out", float_type(), shape)};
}

Array& Case::opaque(std::string name, size_t device_bytes, size_t reference_bytes) {
  Array& array = place(std::move(name), Role::kOpaque, {}, {static_cast<int>(device_bytes), 1});
  array.dense.assign(reference_bytes, kNanByte);
  array.on_device = {.data = array.memory.get() + array.layout.origin, .device = device()};
  array.on_reference = {.data = array.dense.data(), .device = kReference};
  return array;
}

BlockArray Case::blocks(std::string name, Format format, const Shape& shape, std::span<const std::byte> bytes) {
  const FormatInfo& info = format_info(format);
  const int size = info.block_bytes;
  const Shape in_blocks = with_columns(shape, columns_of(shape) / info.block_weights);
  Array& array = place(std::move(name), Role::kInput, in_blocks, {size, info.alignment});
  const Layout& layout = array.layout;
  array.dense.resize(bytes.size());
  for_each_element(in_blocks, layout,
                   [&](int64_t i, int64_t at) { std::memcpy(&array.image[at], &bytes[i * size], size); });
  for_each_element(in_blocks, layout,
                   [&](int64_t i, int64_t at) { std::memcpy(&array.dense[i * size], &array.image[at], size); });
  upload(array);  // for packing, which precedes run()
  note(fmt::format("{}: {} {}, strides {} in bytes, {} bytes past a multiple of 64", array.name, info.name,
                   list_of(shape.sizes, shape.rank), list_of(device_strides(array), shape.rank), layout.origin % 64));
  return {.on_device = {array.memory.get() + layout.origin, format, shape, device(), device_strides(array)},
          .on_host = {&array.image[layout.origin], format, shape, {}, layout.strides},
          .on_reference = {array.dense.data(), format, shape, kReference}};
}

void Case::spoil(Array& array, int64_t element, double value) {
  for_each_element(array.shape, array.layout, [&](int64_t i, int64_t at) {
    if (i == element) store(array.on_device.type, &array.image[at], value);
  });
  note(fmt::format("{} is {}", element_name(array, element), value));
}

void Case::renumber(Array& array, const std::function<double(double)>& on_device) {
  for_each_element(array.shape, array.layout, [&](int64_t i, int64_t at) {
    store(array.on_device.type, &array.image[at], on_device(array.given[i]));
  });
}

void Case::upload(const Array& array) const {
  const int64_t near = array.near_bytes, far = array.layout.bytes - near;
  workbench().copy(array.memory.get(), array.image.data(), near);
  if (far > 0) workbench().copy(array.memory.get() + near + Rig::kFar, &array.image[near], far);
}

void Case::upload(std::byte poison) {
  for (Array& array : arrays_) {
    if (array.role == Role::kOutput || array.role == Role::kOpaque) std::ranges::fill(array.image, poison);
    upload(array);
  }
}

std::vector<std::byte> Case::download(const Array& array) const {
  const int64_t near = array.near_bytes, far = array.layout.bytes - near;
  std::vector<std::byte> bytes(array.image.size());
  workbench().copy(bytes.data(), array.memory.get(), near);
  if (far > 0) workbench().copy(&bytes[near], array.memory.get() + near + Rig::kFar, far);
  workbench().wait();
  return bytes;
}

void Case::collect(Array& array, bool is_repeat) {
  std::vector<std::byte> bytes = download(array);
  if (is_written(array)) {
    array.actual.resize(array.shape.elements());
    for_each_element(array.shape, array.layout, [&](int64_t i, int64_t at) {
      const double value = array.role == Role::kOpaque ? 0 : load(array.on_device.type, &bytes[at]);
      const double first = std::exchange(array.actual[i], value);
      if (is_repeat && std::bit_cast<uint64_t>(first) != std::bit_cast<uint64_t>(value)) {
        throw Failure(fmt::format("{} is {} from one call and {} from the next, or wasn't written",
                                  element_name(array, i), first, value));
      }
      std::memcpy(&bytes[at], &array.image[at], array.element_bytes);
    });
  }
  if (std::memcmp(bytes.data(), array.image.data(), bytes.size()) == 0) return;
  const int64_t offset = std::ranges::mismatch(bytes, array.image).in1 - bytes.begin() - array.layout.origin;
  throw Failure(fmt::format("the call wrote {} {}, at byte {} from its first element",
                            is_written(array) ? "outside" : "to the input", array.name, offset));
}

void Case::run(const Call& call) {
  call({.is_reference = true});
  for (Array& array : arrays_) {
    if (array.role != Role::kOutput && array.role != Role::kUpdated) continue;
    array.expected.resize(array.shape.elements());
    for (size_t i = 0; i < array.expected.size(); ++i) {
      array.expected[i] = load(array.on_reference.type, &array.dense[i * sizeof(double)]);
    }
  }

  for (const bool is_repeat : {false, true}) {
    upload(is_repeat ? kNanByte : kLargeByte);
    const Side side{.is_reference = false, .stream = {workbench().stream().handle, is_repeat ? 1 : 0}};
    if (is_repeat && in_turn({true, false, false, false})) {  // graphs are slow to make
      workbench().record([&] { call(side); })();
    } else {
      call(side);
    }
    for (Array& array : arrays_) collect(array, is_repeat);
  }
}

bool Case::run_spoilt(const Call& call) {
  if (is_gpu(device())) return run(call), true;
  upload(kLargeByte);
  try {
    call({.is_reference = false});
  } catch (const Error&) {
    for (const Array& array : arrays_) {
      if (array.role != Role::kOpaque && download(array) != array.image) {
        throw Failure(fmt::format("the call wrote to {} before it was refused", array.name));
      }
    }
    return false;
  }
  throw Failure("the call wasn't refused");
}

double Case::compare(const Array& out, const PerElement& slack) {
  const DataType type = out.on_device.type;
  std::vector<int64_t> wrong;
  double squares = 0;
  for (int64_t i = 0; i < std::ssize(out.actual); ++i) {
    const double actual = out.actual[i], expected = out.expected[i];
    if (actual == expected || (std::isnan(actual) && std::isnan(expected))) continue;
    const double room = std::isfinite(expected) ? slack(i) : 0;
    if (!(std::abs(actual - expected) <= room ||
          (rounded(type, expected - room) <= actual && actual <= rounded(type, expected + room)))) {
      wrong.push_back(i);
    } else if (room > 0) {
      const double share = excess(type, actual, expected) / room;
      squares += share * share;
      share_of_tolerance_ = std::max(share_of_tolerance_, share);
    }
  }
  if (wrong.empty()) return std::sqrt(squares / static_cast<double>(std::max<size_t>(out.actual.size(), 1)));
  const auto tell = [&](int64_t i) {
    return fmt::format("{} is {:.9g}, and should be {:.9g} within {:.2g}", element_name(out, i), out.actual[i],
                       out.expected[i], slack(i));
  };
  throw Failure(fmt::format("{} of {} results are wrong\nfirst: {}\nlast: {}", wrong.size(), out.actual.size(),
                            tell(wrong.front()), tell(wrong.back())));
}

void Case::expect_near(const Array& out, const PerElement& slack) { compare(out, slack); }

void Case::expect_exact(const Array& out) {
  compare(out, [](int64_t) { return 0.0; });
}

void Case::expect_noise(const Array& out, const PerElement& deviation) {
  const double mean = kDeviationsAllowed * compare(out, [&](int64_t i) { return kDeviationsAllowed * deviation(i); });
  if (out.shape.elements() >= kManyResults && mean > kMeanDeviationsAllowed) {
    throw Failure(fmt::format("the errors of {} have a root mean square of {:.2f} deviations, and the limit is {}",
                              out.name, mean, kMeanDeviationsAllowed));
  }
}

}  // namespace quern::test
