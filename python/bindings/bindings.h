// The parts of the module, and the arguments that they share.
#pragma once

#include <fmt/core.h>

#include <charconv>

#include "call.h"
#include "quern/attention.h"

namespace quern::python {

void bind_files(nb::module_& module);
void bind_rows(nb::module_& module);
void bind_products(nb::module_& module);
void bind_attention(nb::module_& module);
void bind_chat(nb::module_& module);
void bind_model(nb::module_& module);

// Called without the GIL. Throws KeyboardInterrupt after Ctrl-C.
inline void handle_signals() {
  const nb::gil_scoped_acquire acquired;
  if (PyErr_CheckSignals() != 0) nb::raise_python_error();
}

inline void check_signals_on_progress(std::string_view /*file*/, uint64_t /*done*/, uint64_t /*total*/) {
  handle_signals();
}

inline auto or_none(const char* name) { return nb::arg(name) = nb::none(); }

// A default that signatures show as 0.95 and not as 0.949999988079071.
inline auto or_float(const char* name, float value) {
  const std::string digits = fmt::format("{}", value);
  double shortest = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), shortest);
  return nb::arg(name) = shortest;
}

// Defines an operation whose last two parameters are `out` and `device`. The others that `parameters` lists end with
// those that only keywords give, so it has nb::kw_only().
template <class Function, class... Parameters>
void def_operation(nb::module_& module, const char* name, const char* summary, Function function,
                   const Parameters&... parameters) {
  module.def(name, function, parameters..., or_none("out"), or_none("device"), summary);
}

CacheType cache_type_named(std::string_view name);
nb::typed<nb::tuple, int, nb::ellipsis> tuple_of(const Shape& shape);

}  // namespace quern::python
