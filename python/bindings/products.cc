// The classes and operations of quern/products.h.
#include "quern/products.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "bindings.h"

namespace quern::python {
namespace {

using namespace nb::literals;

void construct(Weights* self, const BlockArray& blocks, const DeviceName& name) {
  const Blocks source = Call("Weights", std::nullopt).blocks("blocks", blocks);
  const Device device = device_named(name).value_or(source.device);
  // Blocks on the host wait for no stream, so they need no PyTorch that knows of the GPU.
  const Stream stream = stream_for(source.device);
  const nb::gil_scoped_release released;
  new (self) Weights(source, device, stream);
}

MatmulOptions options_of(const Call& call, const AnyArray& bias, bool accumulate, const Array& out) {
  if (accumulate && out.is_none()) call.arguments().refuse("accumulate needs an `out` to add to");
  return {call.optional("bias", bias), accumulate};
}

int64_t rows_of(const Weights& weights) { return lifted(weights.shape())[2]; }

}  // namespace

void bind_products(nb::module_& module) {
  nb::class_<Weights>(module, "Weights", "Matrices [..., rows, columns], packed once for a device's kernels.")
      .def("__init__", construct, "blocks"_a, or_none("device"),
           "The device is that of the blocks by default. The blocks aren't needed afterwards.")
      .def_prop_ro("format", [](const Weights& self) { return format_info(self.format()).name; })
      .def_prop_ro("shape", [](const Weights& self) { return tuple_of(self.shape()); })
      .def_prop_ro("device", [](const Weights& self) { return to_string(self.device()); })
      .def_prop_ro("nbytes", &Weights::bytes)
      .def("__repr__", [](const Weights& self) {
        return nb::str("<quern.Weights {} {} on {}>")
            .format(format_info(self.format()).name, tuple_of(self.shape()), to_string(self.device()));
      });

  module.def(
      "matmul",
      [](const Weights& weights, const Array& x, const AnyArray& bias, bool accumulate, const DType& dtype,
         const Array& out) {
        Call call("matmul", weights.device());
        const ConstTensor input = call.input("x", x, 1);
        const MatmulOptions options = options_of(call, bias, accumulate, out);
        const Shape shape = with_last(without_last(input.shape), rows_of(weights));
        const Tensor output = call.output("out", out, {x, shape, input.type}, dtype);
        return call.run([&](Stream stream) { matmul(weights, input, output, options, stream); });
      },
      "weights"_a, "x"_a, or_none("bias"), nb::kw_only(), "accumulate"_a = false, or_none("dtype"), or_none("out"),
      "x @ weights.T + bias. Each batch dimension of x is a multiple of the weights'.");

  module.def(
      "expert_matmul",
      [](const Weights& experts, const Array& x, const AnyArray& ids, const AnyArray& bias, bool accumulate,
         const DType& dtype, const Array& out) {
        Call call("expert_matmul", experts.device());
        const ConstTensor input = call.input("x", x);
        const ConstTensor picks = call.input("ids", ids);
        const MatmulOptions options = options_of(call, bias, accumulate, out);
        call.arguments().require_rank("ids", picks.shape, 2, 2);
        const Tensor output = call.output("out", out, {x, with_last(picks.shape, rows_of(experts)), input.type}, dtype);
        return call.run([&](Stream stream) { expert_matmul(experts, input, picks, output, options, stream); });
      },
      "experts"_a, "x"_a, "ids"_a, or_none("bias"), nb::kw_only(), "accumulate"_a = false, or_none("dtype"),
      or_none("out"), "Multiplies x [tokens, columns] or [tokens, slots, columns] by experts[ids[token, slot]].");
}

}  // namespace quern::python
