#include "arrays.h"

#include <dlpack/dlpack.h>
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <memory>
#include <string>

#include "quern/error.h"

namespace quern::python {
namespace {

struct TypeName {
  DataType type;
  DLDataTypeCode code;
  const char* name;  // in both libraries
};
constexpr std::array<TypeName, 7> kTypes{{{DataType::kF32, kDLFloat, "float32"},
                                          {DataType::kF16, kDLFloat, "float16"},
                                          {DataType::kBF16, kDLBfloat, "bfloat16"},
                                          {DataType::kF64, kDLFloat, "float64"},
                                          {DataType::kI16, kDLInt, "int16"},
                                          {DataType::kI32, kDLInt, "int32"},
                                          {DataType::kI64, kDLInt, "int64"}}};

struct Numpy {
  nb::module_ module = nb::module_::import_("numpy");
  nb::object ndarray = module.attr("ndarray");
  nb::object empty = module.attr("empty");
  nb::object to_dlpack = ndarray.attr("__dlpack__");
  nb::tuple version = nb::make_tuple(DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION);
};

// Tensor.__dlpack__ takes microseconds, and DLPack's table of C functions almost no time.
const DLPackExchangeAPI* exchange_of(nb::handle tensor_type) {
  const nb::object capsule = nb::getattr(tensor_type, "__dlpack_c_exchange_api__", nb::none());
  if (capsule.is_none()) throw Error("Quern needs PyTorch 2.11 or later");
  const auto* exchange =
      static_cast<const DLPackExchangeAPI*>(nb::cast<nb::capsule>(capsule).data("dlpack_exchange_api"));
  if (exchange->header.version.major != DLPACK_MAJOR_VERSION) {
    throw Error(
        fmt::format("PyTorch speaks DLPack {}, and Quern {}", exchange->header.version.major, DLPACK_MAJOR_VERSION));
  }
  return exchange;
}

struct Torch {
  nb::module_ module = nb::module_::import_("torch");
  nb::object tensor = module.attr("Tensor");
  nb::object new_empty = tensor.attr("new_empty");
  nb::object requires_grad = nb::steal(PyUnicode_InternFromString("requires_grad"));
  nb::object is_negated = tensor.attr("is_neg");
  nb::object is_grad_enabled = module.attr("is_grad_enabled");
  // PyTorch is retiring torch.jit, so a later release may lack this.
  nb::object is_tracing = nb::getattr(nb::getattr(module, "jit", nb::none()), "is_tracing", nb::none());
  nb::object increment_version = module.attr("autograd").attr("graph").attr("increment_version");
  const DLPackExchangeAPI* exchange = exchange_of(tensor);
};

// Never freed, since it would outlive the interpreter. It is no guarded static, because an import lets go of the GIL,
// and a second thread would then wait for the guard while holding it.
template <class Library>
const Library* loaded = nullptr;

template <class Library>
const Library& library() {
  if (loaded<Library> == nullptr) loaded<Library> = new Library();
  return *loaded<Library>;
}

bool is_torch_imported() {
  if (loaded<Torch> != nullptr) return true;
  const nb::handle module = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
  return module.is_valid() && !module.is_none();
}

bool is_of_type(nb::handle value, nb::handle type) {
  return PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr())) != 0;
}

bool is_numpy(nb::handle array) { return is_of_type(array, library<Numpy>().ndarray); }

bool is_true(nb::handle value) { return value.ptr() == Py_True; }

std::string text_of(nb::handle value) { return nb::str(value).c_str(); }

// The rest of the sentence that starts with the array's name.
struct Unfit {
  std::string problem;
};

View view_of(const DLTensor& source, nb::handle array) {
  if (source.ndim > kMaxRank) throw Unfit{fmt::format("has {} dimensions, but the most is {}", source.ndim, kMaxRank)};
  const DLDeviceType place = source.device.device_type;
  if (place != kDLCPU && place != kDLCUDAHost && place != kDLCUDA) {
    throw Unfit{fmt::format("is on {}, but must be on the CPU or a CUDA GPU", text_of(array.attr("device")))};
  }
  const auto type = std::ranges::find_if(kTypes, [&](const TypeName& known) {
    return source.dtype.code == known.code && source.dtype.bits == 8 * size_of(known.type);
  });
  const bool holds_bytes = source.dtype.code == kDLUInt && source.dtype.bits == 8;
  if (type == kTypes.end() && !holds_bytes) {
    throw Unfit{fmt::format("is {}, which Quern doesn't take", text_of(array.attr("dtype")))};
  }
  View view{{static_cast<std::byte*>(source.data) + source.byte_offset, holds_bytes ? DataType{} : type->type,
             Shape(std::span<const int64_t>(source.shape, source.ndim)),
             place == kDLCUDA ? Device{DeviceKind::kCuda, source.device.device_id} : Device{}},
            holds_bytes};
  if (source.strides != nullptr) std::copy_n(source.strides, source.ndim, view.tensor.strides.begin());
  return view;
}

View view_of_numpy(nb::handle array) {
  const Numpy& numpy = library<Numpy>();
  const auto capsule = nb::cast<nb::capsule>(numpy.to_dlpack(array, nb::arg("max_version") = numpy.version));
  const auto* managed = static_cast<const DLManagedTensorVersioned*>(capsule.data("dltensor_versioned"));
  View view = view_of(managed->dl_tensor, array);
  view.is_read_only = (managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0;
  return view;
}

View view_of_torch(nb::handle array) {
  const Torch& torch = library<Torch>();
  DLTensor source{};
  if (torch.exchange->dltensor_from_py_object_no_sync(array.ptr(), &source) != 0) nb::raise_python_error();
  const View view = view_of(source, array);
  if (source.dtype.code == kDLInt || source.dtype.code == kDLUInt) return view;
  // DLPack shows the memory alone, so whatever else PyTorch knows of these floats would be lost in silence.
  if (is_true(array.attr(torch.requires_grad)) && is_true(torch.is_grad_enabled())) {
    throw Unfit{"requires a gradient, which this operation doesn't record: use torch.no_grad() or detach()"};
  }
  if (is_true(torch.is_negated(array))) throw Unfit{"is a lazily negated view: use resolve_neg()"};
  return view;
}

}  // namespace

View view_of(const char* operation, const char* name, nb::handle array) {
  try {
    if (is_numpy(array)) return view_of_numpy(array);
    if (is_torch_imported() && is_of_type(array, library<Torch>().tensor)) return view_of_torch(array);
  } catch (const Unfit& unfit) {
    throw Error(fmt::format("{}: {} {}", operation, name, unfit.problem));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_BufferError) && !error.matches(PyExc_RuntimeError)) throw;
    const std::string reason = text_of(error.value());
    throw Error(fmt::format("{}: {} can't be shared: {}", operation, name, reason.substr(0, reason.find('\n'))));
  }
  nb::raise_type_error("%s: %s must be a NumPy array or a PyTorch tensor, not %s", operation, name,
                       nb::inst_name(array).c_str());
}

// PyTorch's DLPack allocator would give tensors that can't be resized, and on which record_stream() does nothing.
nb::object allocate_like(nb::handle like, const Shape& shape, nb::handle dtype) {
  const auto sizes = nb::steal<nb::tuple>(PyTuple_New(shape.rank));
  if (!sizes.is_valid()) nb::raise_python_error();
  for (int i = 0; i < shape.rank; ++i) PyTuple_SetItem(sizes.ptr(), i, nb::int_(shape[i]).release().ptr());
  if (is_numpy(like)) return library<Numpy>().empty(sizes, dtype);
  return library<Torch>().new_empty(like, sizes, nb::arg("dtype") = dtype);
}

nb::object dtype_like(nb::handle like, DataType type) {
  const bool wants_numpy = is_numpy(like);
  if (wants_numpy && type == DataType::kBF16) type = DataType::kF32;  // which holds all of its values
  const nb::module_& module = wants_numpy ? library<Numpy>().module : library<Torch>().module;
  return module.attr(std::ranges::find(kTypes, type, &TypeName::type)->name);
}

nb::object allocate_bytes(size_t count, Device device) {
  if (device.kind != DeviceKind::kCuda) return library<Numpy>().empty(count, "uint8");
  const nb::module_& torch = library<Torch>().module;
  return torch.attr("empty")(count, nb::arg("dtype") = torch.attr("uint8"),
                             nb::arg("device") = to_string(device).c_str());
}

bool is_traced(nb::handle array) {
  if (is_numpy(array)) return false;
  const nb::object& is_tracing = library<Torch>().is_tracing;
  return !is_tracing.is_none() && is_true(is_tracing());
}

void note_overwritten(nb::handle array) {
  if (!is_numpy(array)) library<Torch>().increment_version(array);
}

std::optional<Device> device_named(const DeviceName& name) {
  if (name.is_none()) return std::nullopt;
  const std::string text = text_of(name);
  std::optional<Device> device = parse_device(text);
  if (device && text == "cuda" && is_torch_imported()) {
    const nb::object cuda = library<Torch>().module.attr("cuda");
    if (is_true(cuda.attr("is_initialized")())) device->index = nb::cast<int>(cuda.attr("current_device")());
  }
  return device;
}

void* current_stream(Device device) {
  void* stream = nullptr;
  if (device.kind == DeviceKind::kCuda && is_torch_imported() &&
      library<Torch>().exchange->current_work_stream(kDLCUDA, device.index, &stream) != 0) {
    nb::raise_python_error();
  }
  return stream;
}

}  // namespace quern::python
