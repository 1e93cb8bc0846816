// A plan's steps with their weights on the GPU. Each is a few of the stand-alone operations.
#pragma once

#include <variant>

#include "backends/executor.h"
#include "backends/metal/attention.h"
#include "backends/metal/rows.h"

namespace quern::metal {

// F32 rows without gaps.
struct Rows {
  float* data = nullptr;
  int64_t count = 0, columns = 0;

  [[nodiscard]] Rows part(int64_t first, int64_t rows) const { return {data + first * columns, rows, columns}; }
  [[nodiscard]] Tensor tensor() const { return dense(data, DataType::kF32, {1, 1, count, columns}); }
};

// Sequences that have equally many tokens, which are neighbours in a pass.
struct Run {
  int64_t first_token, tokens;
  Sequences sequences;
};

// The tokens of a step that take one form of the kernels.
struct Pass {
  Form form;
  Rows stream;
  ConstTensor positions;  // [1, 1, 1, tokens]
  std::vector<Run> runs;
};

// What all steps share. Dispatches run in order, so each step can reuse the memory of the one before.
struct Workspace {
  explicit Workspace(Gpu& gpu) : encoder(gpu) {}

  Rows rows(Scratch& memory, int64_t count, int64_t columns) {
    return {memory.reserve<float>(encoder.gpu(), count * columns), count, columns};
  }

  Encoder encoder;
  Scratch normed, heads, gates, ups, scores, picks, shares, sorted, parts;
};

// Floats in the GPU's memory, or none.
class Vector {
 public:
  Vector(Gpu& gpu, const std::vector<float>& values);

  [[nodiscard]] std::optional<ConstTensor> tensor() const;

 private:
  int64_t size_;
  std::shared_ptr<std::byte> memory_;
};

class NormLayer {
 public:
  NormLayer(Gpu& gpu, const Norm& norm);

  void encode(Encoder& encoder, const ConstTensor& x, const Tensor& out) const;
  [[nodiscard]] Rows normed(Workspace& space, Rows x) const;

 private:
  NormKind kind_;
  float epsilon_;
  Vector gain_, bias_;
};

class LinearLayer {
 public:
  LinearLayer(Gpu& gpu, const Projection& projection);

  [[nodiscard]] int64_t rows() const { return tiles_.shape()[2]; }
  void encode(Encoder& encoder, Form form, Rows x, const Tensor& out, bool accumulates = false) const;

 private:
  Tiles tiles_;
  Vector bias_;
};

class AttentionLayer {
 public:
  AttentionLayer(Gpu& gpu, const AttentionStep& step, const ExecutorOptions& options);

  void encode(Workspace& space, const Pass& pass) const;

 private:
  NormLayer norm_;
  LinearLayer query_, key_, value_, output_;
  std::optional<NormLayer> query_norm_, key_norm_;
  Rotation rotation_;
  int heads_;
  AttentionOptions options_;
  std::shared_ptr<std::byte> pages_;
  KvCache cache_;
};

class FeedForwardLayer {
 public:
  FeedForwardLayer(Gpu& gpu, const FeedForwardStep& step);

  void encode(Workspace& space, const Pass& pass) const;

 private:
  NormLayer norm_;
  std::optional<LinearLayer> gate_;
  LinearLayer up_, down_;
  Activation activation_;
};

class ExpertLayer {
 public:
  ExpertLayer(Gpu& gpu, const ExpertStep& step);

  void encode(Workspace& space, const Pass& pass) const;

 private:
  NormLayer norm_;
  LinearLayer router_;
  Tiles gate_, up_, down_;
  int used_;
  Activation activation_;
};

using Layer = std::variant<AttentionLayer, FeedForwardLayer, ExpertLayer>;

Layer load_layer(Gpu& gpu, const Step& step, const ExecutorOptions& options);

}  // namespace quern::metal
