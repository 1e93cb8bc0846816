#include <cstring>

#include "bindings.h"
#include "quern/error.h"

namespace quern::python {
namespace {

// A message may quote a path or a damaged file, so it needn't be UTF-8.
void raise_error(const std::exception_ptr& exception, void* type) {
  try {
    std::rethrow_exception(exception);
  } catch (const Error& error) {
    const auto length = static_cast<Py_ssize_t>(std::strlen(error.what()));
    const nb::object message = nb::steal(PyUnicode_DecodeUTF8(error.what(), length, "backslashreplace"));
    if (message.is_valid()) PyErr_SetObject(static_cast<PyObject*>(type), message.ptr());
  }
}

void bind_all(nb::module_& module) {
  nb::set_leak_warnings(false);  // a daemon thread or a cycle may hold weights at exit, which is no fault
  module.attr("__version__") = QUERN_VERSION;
  const nb::exception<Error> error(module, "Error", PyExc_RuntimeError);
  error.attr("__doc__") = "Bad input, a bad file or a failing device. The message names the cause.";
  nb::register_exception_translator(raise_error, error.ptr());

  module.def("set_threads", set_threads, nb::arg("threads"), "Sets the threads of operations on the CPU; 0 picks.");
  bind_files(module);
  bind_rows(module);
  bind_products(module);
  bind_attention(module);
  bind_chat(module);
  bind_model(module);
}

}  // namespace

nb::typed<nb::tuple, int, nb::ellipsis> tuple_of(const Shape& shape) {
  nb::list sizes;
  for (int i = 0; i < shape.rank; ++i) sizes.append(shape[i]);
  return nb::tuple(sizes);
}

}  // namespace quern::python

NB_MODULE(_quern, module) { quern::python::bind_all(module); }  // NOLINT(performance-unnecessary-value-param)
