#pragma once

#include <vector>

#include "backends/cpu/row_groups.h"
#include "backends/cpu/shared_pool.h"
#include "quern/products.h"

namespace quern::cpu {

// Multiplies rows of a caller's tensor by matrices that are packed one after another from `first`. Neighbours in the
// queue that have the same matrix are multiplied together, and the queue runs whenever it has some megabytes of inputs.
class ProductQueue {
 public:
  // Offsets into the tensors, in elements.
  struct Row {
    int64_t matrix, input, bias, output;
  };

  // The `rows` to come use about `matrices` different ones. A thread has one queue at a time.
  ProductQueue(const PackedMatrix& first, const ConstTensor& x, const MatmulOptions& options, const Tensor& out,
               int64_t rows, int64_t matrices, Stream stream);

  void add(const Row& row);
  void run();

 private:
  // Kept from call to call, so that a small product allocates nothing.
  struct Memory {
    std::vector<Row> rows;
    RowGroups groups;
    Buffer inputs;
  };

  static Memory& memory_of_this_thread();
  void encode(const Row& row, Strided<std::byte> chunks) const;
  void multiply(const RowGroups::Group& group, int64_t panel, Strided<std::byte> inputs) const;

  const PackedMatrix& first_;
  const ConstTensor& x_;
  const MatmulOptions& options_;
  const Tensor& out_;
  SharedPool pool_;
  Memory& memory_;
};

}  // namespace quern::cpu
