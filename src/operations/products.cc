// The functions of quern/products.h.
#include "quern/products.h"

#include "backends/operations.h"
#include "operations/arguments.h"

namespace quern {
namespace {

void require_columns(const Arguments& arguments, const ConstTensor& x, const Shape& weights) {
  if (x.shape[3] != weights[3]) arguments.refuse("x has {} columns, but the weights have {}", x.shape[3], weights[3]);
}

MatmulOptions checked(const Arguments& arguments, const Weights& weights, MatmulOptions options) {
  if (weights.device() != arguments.device()) {
    arguments.refuse("the weights are on {}, but the call is on {}", to_string(weights.device()),
                     to_string(arguments.device()));
  }
  if (!options.bias) return options;
  const Shape given = options.bias->shape;
  const Shape rows = without_last(weights.shape());
  options.bias = arguments.broadcast("bias", *options.bias, rows);
  if (lifted(given)[3] != lifted(rows)[3]) {
    arguments.refuse("bias has the shape {}, but the weights have {} rows", to_string(given), lifted(rows)[3]);
  }
  return options;
}

}  // namespace

Weights::Weights(const Blocks& blocks, Device device, Stream stream)
    : format_(blocks.format), shape_(blocks.shape), device_(device) {
  const Arguments arguments("Weights", is_gpu(blocks.device) ? device : blocks.device);
  const Blocks source = arguments.input("blocks", blocks);
  arguments.require_rank("blocks", blocks.shape, 2);
  arguments.require_within("the number of rows", source.shape[2], 0, kMaxCount);
  arguments.require_within("the number of columns", source.shape[3], 0, kMaxCount);
  packed_ = operations_of(device).products.pack(source, device, stream);
}

size_t Weights::bytes() const { return packed_->bytes(); }

void matmul(const Weights& weights, const ConstTensor& x, const Tensor& out, const MatmulOptions& options,
            Stream stream) {
  Arguments arguments("matmul", out.device);
  const Tensor result = arguments.output("out", out);
  const MatmulCall call{arguments.input("x", x), checked(arguments, weights, options), result};
  const Shape matrices = lifted(weights.shape());
  arguments.require_rank("x", x.shape, 1);
  require_columns(arguments, call.x, matrices);
  if (!is_multiple(call.x.shape[0], matrices[0]) || !is_multiple(call.x.shape[1], matrices[1])) {
    arguments.refuse("x has the shape {}, whose batch dimensions aren't multiples of the weights', {}",
                     to_string(x.shape), to_string(weights.shape()));
  }
  arguments.require_shape("out", out.shape, with_last(without_last(x.shape), matrices[2]));
  if (out.shape.elements() > 0) weights.packed().matmul(call, stream);
}

void expert_matmul(const Weights& experts, const ConstTensor& x, const ConstTensor& ids, const Tensor& out,
                   const MatmulOptions& options, Stream stream) {
  Arguments arguments("expert_matmul", out.device);
  const Tensor result = arguments.output("out", out);
  arguments.require_rank("experts", experts.shape(), 3, 3);
  ExpertCall call{arguments.input("x", x), arguments.input("ids", ids, Holds::kIndexes),
                  checked(arguments, experts, options), result};
  arguments.require_rank("x", x.shape, 2, 3);
  arguments.require_rank("ids", ids.shape, 2, 2);
  require_columns(arguments, call.x, lifted(experts.shape()));
  const int64_t tokens = ids.shape[0];
  const int64_t slots = ids.shape[1];
  const bool shares_input = x.shape.rank == 2 || x.shape[1] == 1;
  if (x.shape[0] != tokens || (!shares_input && x.shape[1] != slots)) {
    arguments.refuse("x has the shape {}, but ids has {} tokens of {} slots", to_string(x.shape), tokens, slots);
  }
  arguments.require_shape("out", out.shape, with_last(ids.shape, experts.shape()[1]));
  if (out.shape.elements() == 0) return;
  arguments.require_ids(call.ids, experts.shape()[0], "experts");
  if (shares_input) {
    call.x.shape.sizes = {1, tokens, slots, call.x.shape[3]};
    call.x.strides = {0, call.x.strides[kMaxRank - x.shape.rank], 0, call.x.strides[3]};
  }
  experts.packed().expert_matmul(call, stream);
}

}  // namespace quern
