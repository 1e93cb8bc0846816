#include "backends/cpu/product_operations.h"

#include <algorithm>

#include "backends/cpu/convert.h"
#include "backends/cpu/product_queue.h"
#include "backends/operations.h"
#include "quern/error.h"

namespace quern::cpu {
namespace {

int64_t offset_of(const Extents& strides, int64_t first, int64_t second, int64_t third) {
  return first * strides[0] + second * strides[1] + third * strides[2];
}

// The bias of the matrix at [a, b].
int64_t bias_offset(const MatmulOptions& options, int64_t a, int64_t b) {
  return options.bias ? offset_of(options.bias->strides, 0, a, b) : 0;
}

// The matrices lie one after another in the same strips.
class PackedStack final : public PackedWeights {
 public:
  PackedStack(const Blocks& blocks, Stream stream, Target target)
      : shape_(blocks.shape),
        first_({blocks.format, nullptr, shape_[2], shape_[3], blocks.strides[2], blocks.strides[3]},
               kernels_for(target)) {
    const int64_t tiles = first_.panels() * kPanelTiles;
    // Views that repeat their elements can be larger than any memory.
    int64_t all_tiles = tiles, bytes = 0;
    const bool overflows = __builtin_mul_overflow(all_tiles, shape_[0], &all_tiles) ||
                           __builtin_mul_overflow(all_tiles, shape_[1], &all_tiles) ||
                           __builtin_mul_overflow(all_tiles, first_.tile_bytes, &bytes);
    if (overflows) throw Error("out of memory: the packed weights would take more than 2^63 bytes");
    first_.first_panel = reserve_strips(memory_, bytes / kPanelTiles);
    first_.panel_stride = static_cast<ptrdiff_t>(first_.tile_bytes);
    if (bytes == 0) return;
    // Packing takes several times as long as copying.
    SharedPool(stream, 4 * bytes)->for_each(all_tiles, [&](int64_t tile, int /*thread*/) {
      const int64_t index = tile / tiles;
      PackedMatrix matrix = first_;
      matrix.source.data = static_cast<const std::byte*>(blocks.data) +
                           offset_of(blocks.strides, index / shape_[1], index % shape_[1], 0);
      matrix.first_panel = first_.panel(index * first_.panels());
      matrix.pack_tile(tile % tiles);
    });
  }

  [[nodiscard]] size_t bytes() const override { return kPanelTiles * first_.first_panel.stride; }

  void matmul(const MatmulCall& call, Stream stream) const override {
    const Shape& shape = call.out.shape;
    const int64_t matrices = shape_[0] * shape_[1];
    const int64_t outer_run = shape[0] / shape_[0], inner_run = shape[1] / shape_[1];
    ProductQueue queue(first_, call.x, call.options, call.out, shape[0] * shape[1] * shape[2], matrices, stream);
    for (int64_t matrix = 0; matrix < matrices; ++matrix) {
      const int64_t a = matrix / shape_[1], b = matrix % shape_[1];
      const int64_t bias = bias_offset(call.options, a, b);
      for (int64_t member = 0; member < outer_run * inner_run; ++member) {
        const int64_t i = a * outer_run + member / inner_run, j = b * inner_run + member % inner_run;
        for (int64_t token = 0; token < shape[2]; ++token) {
          queue.add({matrix, offset_of(call.x.strides, i, j, token), bias, offset_of(call.out.strides, i, j, token)});
        }
      }
    }
    queue.run();
  }

  void expert_matmul(const ExpertCall& call, Stream stream) const override {
    const int64_t tokens = call.out.shape[1], slots = call.out.shape[2];
    ProductQueue queue(first_, call.x, call.options, call.out, tokens * slots, std::min(tokens * slots, shape_[1]),
                       stream);
    const auto expert_of = [&](int64_t pick) {
      return read_index(call.ids, pick / slots * call.ids.strides[2] + pick % slots * call.ids.strides[3]);
    };
    for_each_pick_by_expert(tokens * slots, expert_of, [&](int64_t expert, int64_t pick) {
      const int64_t token = pick / slots, slot = pick % slots;
      queue.add({expert, offset_of(call.x.strides, 0, token, slot), bias_offset(call.options, 0, expert),
                 offset_of(call.out.strides, 0, token, slot)});
    });
    queue.run();
  }

 private:
  Shape shape_;
  PackedMatrix first_;
  Buffer memory_;
};

class Products final : public ProductOperations {
 public:
  [[nodiscard]] std::shared_ptr<const PackedWeights> pack(const Blocks& blocks, Device /*device*/,
                                                          Stream stream) const override {
    return pack_weights(blocks, stream, chosen_target());
  }
};

}  // namespace

std::shared_ptr<const PackedWeights> pack_weights(const Blocks& blocks, Stream stream, Target target) {
  return std::make_shared<PackedStack>(blocks, stream, target);
}

const ProductOperations& product_operations() {
  static const Products products;
  return products;
}

}  // namespace quern::cpu
