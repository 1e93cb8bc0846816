// The stand-alone operations. Each call is one command buffer.
#include "backends/metal/attention.h"
#include "backends/metal/backend.h"
#include "backends/metal/rows.h"

namespace quern::metal {
namespace {

template <class Encode>
void submit(Gpu& gpu, Stream stream, Encode encode) {
  Encoder encoder(gpu, stream.handle);
  encode(encoder);
  encoder.submit();
}

class MetalWeights final : public PackedWeights {
 public:
  MetalWeights(Gpu& gpu, const Blocks& blocks, Stream stream)
      : gpu_(gpu), tiles_(gpu, blocks, is_gpu(blocks.device), stream.handle) {}

  [[nodiscard]] size_t bytes() const override { return tiles_.bytes(); }

  void matmul(const MatmulCall& call, Stream stream) const override {
    submit(gpu_, stream, [&](Encoder& encoder) { tiles_.multiply(encoder, call, form_of(call.out)); });
  }

  void expert_matmul(const ExpertCall& call, Stream stream) const override {
    submit(gpu_, stream, [&](Encoder& encoder) {
      Scratch sorted;
      tiles_.multiply(encoder, call, Routing(encoder, call.ids, tiles_.shape()[1], form_of(call.out), sorted));
    });
  }

 private:
  // By how many pairs a matrix has on average.
  [[nodiscard]] Form form_of(const Tensor& out) const {
    return form_for(divide_up(out.shape.elements() / out.shape[3], tiles_.shape()[0] * tiles_.shape()[1]));
  }

  Gpu& gpu_;
  Tiles tiles_;
};

class MetalOperations final : public RowOperations, public ProductOperations, public AttentionOperations {
 public:
  explicit MetalOperations(Gpu& gpu) : gpu_(gpu) {}

  [[nodiscard]] Operations all() const { return {*this, *this, *this}; }

  void dequantize(const Blocks& blocks, const Tensor& out, Stream stream) const override {
    submit(gpu_, stream, [&](Encoder& encoder) { metal::dequantize(encoder, blocks, std::nullopt, out); });
  }
  void get_rows(const Blocks& table, const ConstTensor& ids, const Tensor& out, Stream stream) const override {
    submit(gpu_, stream, [&](Encoder& encoder) { metal::dequantize(encoder, table, ids, out); });
  }
  void copy(const ConstTensor& x, const Tensor& out, Stream stream) const override {
    submit(gpu_, stream, [&](Encoder& encoder) { metal::copy(encoder, x, out); });
  }
  void elementwise(const ElementwiseCall& call, Stream stream) const override { run(stream, call); }
  void scores(const ScoresCall& call, Stream stream) const override { run(stream, call); }
  void norm(const NormCall& call, Stream stream) const override { run(stream, call); }
  void rope(const RopeCall& call, Stream stream) const override { run(stream, call); }
  void top_k(const TopKCall& call, Stream stream) const override { run(stream, call); }

  [[nodiscard]] std::shared_ptr<const PackedWeights> pack(const Blocks& blocks, Device /*device*/,
                                                          Stream stream) const override {
    return std::make_shared<MetalWeights>(gpu_, blocks, stream);
  }

  [[nodiscard]] size_t page_bytes(CacheType type, int kv_heads, int head_size) const override {
    return metal::page_bytes(type, kv_heads, head_size);
  }
  void store_kv(const StoreKvCall& call, Stream stream) const override { run(stream, call); }
  void attention(const AttentionCall& call, Stream stream) const override {
    run(stream, call, form_for(call.out.shape[1]));
  }

 private:
  template <class... Arguments>
  void run(Stream stream, const Arguments&... arguments) const {
    submit(gpu_, stream, [&](Encoder& encoder) { encode(encoder, arguments...); });
  }

  Gpu& gpu_;
};

}  // namespace

Operations operations_of(Device device) {
  if (device.kind == DeviceKind::kMetal) {
    static const MetalOperations apple(gpu_of(device));
    return apple.all();
  }
  static const MetalOperations emulated(gpu_of(device));
  return emulated.all();
}

}  // namespace quern::metal
