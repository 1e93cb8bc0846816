// Formats, blocks and GGUF files.
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include "bindings.h"
#include "gguf/model_file.h"

namespace quern::python {
namespace {

using namespace nb::literals;

template <class Value>
using Named = nb::typed<nb::dict, nb::str, Value>;

struct GgufFile {
  Named<Untyped> metadata;
  Named<BlockArray> tensors;
};

Blocks describe(const BlockArray& blocks) { return Call("Blocks", std::nullopt).blocks("data", blocks); }

void construct(BlockArray* self, const AnyArray& data, std::optional<std::string_view> format) {
  if (!format) {
    const View view = view_of("Blocks", "data", data);
    if (view.holds_bytes) Arguments("Blocks", {}).refuse("data is uint8, so it needs a format");
    format = name_of(view.tensor.type);
  }
  const BlockArray blocks{data, format_named(*format)};
  describe(blocks);
  new (self) BlockArray(blocks);
}

// Bytes that aren't UTF-8 are kept, as in Python's file names.
nb::object to_python(const std::string& text) {
  nb::object result = nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "surrogateescape"));
  if (!result.is_valid()) nb::raise_python_error();
  return result;
}

template <class Number>
nb::object to_python(const Number& number) {
  return nb::cast(number);
}

template <class Element>
nb::object to_python(const std::vector<Element>& elements) {
  nb::list list;
  for (const Element& element : elements) list.append(to_python(element));
  return list;
}

BlockArray to_python(const StoredTensor& tensor, nb::handle owner) {
  std::vector<size_t> shape(tensor.shape.rbegin(), tensor.shape.rend());
  shape.back() = format_info(tensor.format).bytes(tensor.shape.front());
  nb::ndarray<nb::numpy, const uint8_t> data(tensor.data.data(), shape.size(), shape.data(), owner);
  return {AnyArray(data.cast()), tensor.format};
}

GgufFile read_file(const std::filesystem::path& path) {
  const ModelFile file = [&] {
    const nb::gil_scoped_release released;
    return read_gguf(path);
  }();
  using Storage = decltype(file.storage);
  const nb::capsule owner(new Storage(file.storage),
                          [](void* storage) noexcept { delete static_cast<Storage*>(storage); });
  GgufFile result;
  for (const auto& [key, value] : file.metadata.entries()) {
    result.metadata[to_python(key)] = std::visit([](const auto& held) { return to_python(held); }, value);
  }
  for (const auto& [name, tensor] : file.tensors) result.tensors[to_python(name)] = to_python(tensor, owner);
  return result;
}

Named<FormatInfo> formats_by_name() {
  Named<FormatInfo> formats;
  for (const FormatInfo& info : all_formats()) formats[nb::cast(info.name)] = FormatInfo(info);
  return formats;
}

}  // namespace

void bind_files(nb::module_& module) {
  nb::class_<FormatInfo>(module, "Format", "A way to store weights, in blocks of a fixed size.")
      .def_ro("name", &FormatInfo::name)
      .def_ro("block_weights", &FormatInfo::block_weights)
      .def_ro("block_bytes", &FormatInfo::block_bytes)
      .def_ro("is_in_gguf", &FormatInfo::is_in_gguf);
  module.def("formats", formats_by_name, "Every format, by name.");

  nb::class_<BlockArray>(module, "Blocks", "Weights as a file stores them, in an array that is not copied.")
      .def("__init__", construct, "data"_a, or_none("format"),
           "Takes uint8 [..., bytes of a row] with the name of a format, or floats without one.")
      .def_prop_ro("data", [](const BlockArray& self) { return Untyped(self.data); })
      .def_prop_ro("format", [](const BlockArray& self) { return format_info(self.format).name; })
      .def_prop_ro(
          "shape", [](const BlockArray& self) { return tuple_of(describe(self).shape); }, "In weights.")
      .def("__repr__", [](const BlockArray& self) {
        return nb::str("<quern.Blocks {} {}>").format(format_info(self.format).name, tuple_of(describe(self).shape));
      });

  nb::class_<GgufFile>(module, "GgufFile")
      .def_ro("metadata", &GgufFile::metadata)
      .def_ro("tensors", &GgufFile::tensors, "Read-only views of the mapped file, which lasts as long as any of them.");
  module.def("read_gguf", read_file, "path"_a, "Maps and checks a GGUF file of any architecture.");
}

}  // namespace quern::python
