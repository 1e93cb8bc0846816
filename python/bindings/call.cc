#include "call.h"

namespace quern::python {
namespace {

constexpr int kMaxThreads = 4096;

int cpu_threads = 0;  // under the GIL

}  // namespace

void set_threads(int threads) {
  Arguments("set_threads", {}).require_within("threads", threads, 0, kMaxThreads);
  cpu_threads = threads;
}

Stream stream_for(Device device) { return {current_stream(device), cpu_threads}; }

ConstTensor Call::input(const char* name, nb::handle array, int least_rank) const {
  const Tensor tensor = typed(name, array).tensor;
  arguments().require_rank(name, tensor.shape, least_rank);
  return tensor;
}

std::optional<ConstTensor> Call::optional(const char* name, nb::handle array) const {
  return array.is_none() ? std::nullopt : std::optional(input(name, array));
}

Blocks Call::blocks(const char* name, const BlockArray& blocks) const {
  const View view = placed(name, blocks.data);
  const Tensor& array = view.tensor;
  const FormatInfo& info = format_info(blocks.format);
  arguments().require_rank(name, array.shape, 1);
  Blocks result{array.data, blocks.format, array.shape, array.device, array.strides};
  if (!view.holds_bytes) {
    if (info.name != name_of(array.type)) {
      arguments().refuse("{} is {}, but blocks of {} come as uint8", name, name_of(array.type), info.name);
    }
    for (int i = 0; i < array.shape.rank; ++i) result.strides[i] *= info.block_bytes;
    return result;
  }
  const int last = array.shape.rank - 1;
  const int64_t row_bytes = array.shape[last];
  if (row_bytes % info.block_bytes != 0) {
    arguments().refuse("{} has rows of {} bytes, but a block of {} has {}", name, row_bytes, info.name,
                       info.block_bytes);
  }
  if (array.strides[last] != 1 && array.shape.elements() > 0) {
    arguments().refuse("the bytes of a row of {} are {} apart, but must be adjacent", name, array.strides[last]);
  }
  result.shape.sizes[last] = row_bytes / info.block_bytes * info.block_weights;
  result.strides[last] = info.block_bytes;
  return result;
}

Tensor Call::output(const char* name, nb::handle out, const Pattern& pattern, nb::handle dtype) {
  nb::object& result = results_.at(result_count_);
  if (out.is_none()) {
    const nb::object type = dtype.is_none() ? dtype_like(pattern.array, pattern.type) : nb::borrow(dtype);
    result = allocate_like(pattern.array, pattern.shape, type);
  } else {
    if (!dtype.is_none()) arguments().refuse("{} has its own type, so dtype must be left out", name);
    result = nb::borrow(out);
    overwritten_[result_count_] = out;
  }
  ++result_count_;
  const View view = typed(name, result);
  if (is_traced(result)) arguments().refuse("{} is being traced, and torch.jit can't record this", name);
  if (view.is_read_only) arguments().refuse("{} is read-only", name);
  if (wanted_.value_or(view.tensor.device) != view.tensor.device) {
    arguments().refuse("the arrays are on {}, but the call is on {}", to_string(view.tensor.device),
                       to_string(*wanted_));
  }
  wanted_ = view.tensor.device;
  return view.tensor;
}

View Call::placed(const char* name, nb::handle array) const {
  View view = view_of(operation_, name, array);
  if (wanted_ == Device{DeviceKind::kReference} && view.tensor.device == Device{}) view.tensor.device = *wanted_;
  return view;
}

View Call::typed(const char* name, nb::handle array) const {
  const View view = placed(name, array);
  if (view.holds_bytes) arguments().refuse("{} is uint8, which only Blocks takes", name);
  return view;
}

}  // namespace quern::python
