// One call of an operation from Python: its views, its results and its stream.
#pragma once

#include <array>
#include <optional>

#include "arrays.h"
#include "operations/arguments.h"

namespace quern::python {

// For the CPU's operations; 0 picks.
void set_threads(int threads);
Stream stream_for(Device device);

// Weights as a file stores them, in an array that is looked at anew in each call.
struct BlockArray {
  AnyArray data;
  Format format{};
};

// The array that a new result takes after.
struct Pattern {
  nb::handle array;
  Shape shape;
  DataType type;
};

class Call {
 public:
  // Host memory goes to the reference if that is the wanted device. With none wanted, the arrays' own does the work.
  Call(const char* operation, std::optional<Device> wanted) : operation_(operation), wanted_(wanted) {}
  Call(const char* operation, const DeviceName& wanted) : Call(operation, device_named(wanted)) {}

  // For the checks that must come before a result's shape is worked out.
  [[nodiscard]] Arguments arguments() const { return {operation_, {}}; }

  [[nodiscard]] ConstTensor input(const char* name, nb::handle array, int least_rank = 0) const;
  [[nodiscard]] std::optional<ConstTensor> optional(const char* name, nb::handle array) const;
  [[nodiscard]] Blocks blocks(const char* name, const BlockArray& blocks) const;
  // A view of `out`, or if that is None of a new array, whose type `dtype` sets unless it is None too.
  Tensor output(const char* name, nb::handle out, const Pattern& pattern, nb::handle dtype = nb::none());

  // Calls work(stream) without the GIL, and gives the first output.
  template <class Work>
  Array run(const Work& work) {
    const Stream stream = stream_for(wanted_.value_or(Device{}));
    {
      const nb::gil_scoped_release released;
      work(stream);
    }
    for (const nb::handle array : overwritten_) {
      if (array.is_valid()) note_overwritten(array);
    }
    return result(0);
  }
  [[nodiscard]] Array result(int index) const { return Array(results_[index]); }

 private:
  [[nodiscard]] View placed(const char* name, nb::handle array) const;
  [[nodiscard]] View typed(const char* name, nb::handle array) const;

  const char* operation_;
  std::optional<Device> wanted_;
  std::array<nb::object, 2> results_;
  std::array<nb::handle, 2> overwritten_;
  int result_count_ = 0;
};

}  // namespace quern::python
