// NumPy arrays and PyTorch tensors, seen through DLPack. All of these need the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "quern/tensor.h"

namespace quern::python {

namespace nb = nanobind;

// Any object, under a name of quern/_types.pyi. The code that uses it checks it, and so can say what is wrong.
template <nb::detail::descr kName>
struct Hinted : nb::object {
  Hinted() = default;
  explicit Hinted(nb::object value) : object(std::move(value)) {}
  Hinted(nb::handle value, nb::detail::borrow_t tag) : object(value, tag) {}
  Hinted(nb::handle value, nb::detail::steal_t tag) : object(value, tag) {}

  static constexpr auto Name = kName;
  static bool check_(nb::handle /*value*/) { return true; }
};
using Array = Hinted<nb::detail::const_name("Array")>;  // of the kind that the result has
using AnyArray = Hinted<nb::detail::const_name("AnyArray")>;
using DType = Hinted<nb::detail::const_name("DType")>;
using DeviceName = Hinted<nb::detail::const_name("Device")>;
using Untyped = Hinted<nb::detail::const_name("typing.Any")>;

// It is valid for as long as its array lives.
struct View {
  Tensor tensor;
  bool holds_bytes = false;  // of uint8, for which `tensor.type` has no value
  bool is_read_only = false;
};

// Throws TypeError or Error, whose message starts with `operation` and has `name`.
View view_of(const char* operation, const char* name, nb::handle array);

// A new array of the kind and on the device of `like`. `dtype` is one of that library's.
nb::object allocate_like(nb::handle like, const Shape& shape, nb::handle dtype);
nb::object dtype_like(nb::handle like, DataType type);
// A NumPy array on the host, and a PyTorch tensor on a GPU.
nb::object allocate_bytes(size_t count, Device device);

// Whether torch.jit.trace is recording, which would leave Quern's work out.
bool is_traced(nb::handle array);
// Tells autograd that a tensor was overwritten, so that it won't use a saved one that has changed.
void note_overwritten(nb::handle array);

// Takes a name or a torch.device. Plain "cuda" is PyTorch's current GPU.
std::optional<Device> device_named(const DeviceName& name);
// PyTorch's current stream, if PyTorch is in use.
void* current_stream(Device device);

}  // namespace quern::python
