#include "backends/operations.h"
#include "backends/reference/operations.h"

namespace quern::reference {
namespace {

// Keeps the blocks as they are.
class ReferenceWeights final : public PackedWeights {
 public:
  explicit ReferenceWeights(const Blocks& blocks)
      : bytes_(format_info(blocks.format).bytes(blocks.shape.elements())),
        blocks_{bytes_.data(), blocks.format, blocks.shape} {
    if (bytes_.empty()) return;
    for_each_row(blocks.shape,
                 [&](const Extents& row) { gather_row(blocks, row, &bytes_[offset_of(row, blocks_.strides)]); });
  }

  [[nodiscard]] size_t bytes() const override { return bytes_.size(); }

  void matmul(const MatmulCall& call, Stream /*stream*/) const override {
    multiply(call.x, call.options, call.out, [&](const Extents& row) {
      return row[0] / (call.x.shape[0] / blocks_.shape[0]) * blocks_.shape[1] +
             row[1] / (call.x.shape[1] / blocks_.shape[1]);
    });
  }

  void expert_matmul(const ExpertCall& call, Stream /*stream*/) const override {
    multiply(call.x, call.options, call.out, [&](const Extents& row) {
      return static_cast<int64_t>(load(call.ids, {0, 0, row[1], row[2]}));
    });
  }

 private:
  // pick(row) gives the number of the matrix for that row of x.
  template <class Pick>
  void multiply(const ConstTensor& x, const MatmulOptions& options, const Tensor& out, Pick pick) const {
    std::vector<std::vector<Extents>> users(blocks_.shape[0] * blocks_.shape[1]);
    for_each_row(out.shape, [&](const Extents& row) { users[pick(row)].push_back(row); });
    for (int64_t number = 0; number < std::ssize(users); ++number) {
      const int64_t a = number / blocks_.shape[1];
      const int64_t b = number % blocks_.shape[1];
      const std::byte* data = bytes_.empty() ? nullptr : &bytes_[offset_of({a, b, 0, 0}, blocks_.strides)];
      std::vector<Vector> inputs;
      for (const Extents& row : users[number]) inputs.push_back(load_row(x, row));
      std::vector<Vector> results = project({{blocks_.format, blocks_.shape[2], blocks_.shape[3], data}}, inputs);
      for (size_t i = 0; i < results.size(); ++i) {
        if (options.bias) add(results[i], load_row(*options.bias, {0, a, b, 0}));
        if (options.accumulate) add(results[i], load_row(out, users[number][i]));
        store_row(out, users[number][i], results[i]);
      }
    }
  }

  std::vector<std::byte> bytes_;
  Blocks blocks_;
};

class ReferenceProducts final : public ProductOperations {
 public:
  [[nodiscard]] std::shared_ptr<const PackedWeights> pack(const Blocks& blocks, Device /*device*/,
                                                          Stream /*stream*/) const override {
    return std::make_shared<ReferenceWeights>(blocks);
  }
};

}  // namespace

const ProductOperations& product_operations() {
  static const ReferenceProducts operations;
  return operations;
}

}  // namespace quern::reference
