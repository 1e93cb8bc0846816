#include "backends/metal/layers.h"

#include <algorithm>

namespace quern::metal {
namespace {

constexpr DataType kF32 = DataType::kF32;

Tiles load_tiles(Gpu& gpu, const Matrix& matrix, int64_t experts = 1) {
  return {gpu, {matrix.data, matrix.format, {1, experts, matrix.rows / experts, matrix.columns}}, false};
}

template <class Loaded, class Source>
std::optional<Loaded> load_if_any(Gpu& gpu, const std::optional<Source>& source) {
  return source ? std::optional(Loaded(gpu, *source)) : std::nullopt;
}

// In place in `ups`.
void activate(Encoder& encoder, Activation activation, const std::optional<Rows>& gates, Rows ups) {
  const bool is_silu = activation == Activation::kSilu;
  const Tensor out = ups.tensor();
  if (gates) {
    encode(encoder, {is_silu ? Arithmetic::kGatedSilu : Arithmetic::kGatedGelu, gates->tensor(), out, 1, out});
  } else {
    encode(encoder, {is_silu ? Arithmetic::kSilu : Arithmetic::kGelu, out, {}, 1, out});
  }
}

// Rows of heads, of which each token has its queries, keys and values side by side.
struct Heads {
  Rows rows;
  int64_t size;

  // [sequences, tokens, count, size]
  [[nodiscard]] Tensor of(int64_t first, int64_t count, int64_t sequences = 1) const {
    const int64_t tokens = rows.count / sequences;
    return {rows.data + first * size,
            kF32,
            {sequences, tokens, count, size},
            {},
            {tokens * rows.columns, rows.columns, size, 1}};
  }

  // [1, 1, tokens, count * size]
  [[nodiscard]] Tensor joined(int64_t first, int64_t count) const {
    return {rows.data + first * size, kF32, {1, 1, rows.count, count * size}, {}, {0, 0, rows.columns, 1}};
  }
};

}  // namespace

Vector::Vector(Gpu& gpu, const std::vector<float>& values) : size_(std::ssize(values)) {
  if (values.empty()) return;
  memory_ = gpu.allocate(values.size() * sizeof(float));
  std::ranges::copy(values, reinterpret_cast<float*>(memory_.get()));
}

std::optional<ConstTensor> Vector::tensor() const {
  if (!memory_) return std::nullopt;
  return dense(memory_.get(), kF32, {1, 1, 1, size_});
}

NormLayer::NormLayer(Gpu& gpu, const Norm& norm)
    : kind_(norm.kind), epsilon_(norm.epsilon), gain_(gpu, norm.gain), bias_(gpu, norm.bias) {}

void NormLayer::encode(Encoder& encoder, const ConstTensor& x, const Tensor& out) const {
  metal::encode(encoder, NormCall{kind_, x, {epsilon_, gain_.tensor(), bias_.tensor()}, out});
}

Rows NormLayer::normed(Workspace& space, Rows x) const {
  const Rows out = space.rows(space.normed, x.count, x.columns);
  encode(space.encoder, x.tensor(), out.tensor());
  return out;
}

LinearLayer::LinearLayer(Gpu& gpu, const Projection& projection)
    : tiles_(load_tiles(gpu, projection.weights)), bias_(gpu, projection.bias) {}

void LinearLayer::encode(Encoder& encoder, Form form, Rows x, const Tensor& out, bool accumulates) const {
  tiles_.multiply(encoder, {x.tensor(), {bias_.tensor(), accumulates}, out}, form);
}

AttentionLayer::AttentionLayer(Gpu& gpu, const AttentionStep& step, const ExecutorOptions& options)
    : norm_(gpu, step.norm),
      query_(gpu, step.query),
      key_(gpu, step.key),
      value_(gpu, step.value),
      output_(gpu, step.output),
      query_norm_(load_if_any<NormLayer>(gpu, step.query_norm)),
      key_norm_(load_if_any<NormLayer>(gpu, step.key_norm)),
      rotation_(gpu, step.rope),
      heads_(step.heads),
      options_{.scale = step.score_scale},
      pages_(gpu.allocate(options.kv_pages * page_bytes(options.cache_type, step.kv_heads, step.head_size))),
      cache_{pages_.get(), options.cache_type, options.kv_pages, step.kv_heads, step.head_size} {}

void AttentionLayer::encode(Workspace& space, const Pass& pass) const {
  Encoder& encoder = space.encoder;
  const int64_t tokens = pass.stream.count, size = cache_.head_size, kv_heads = cache_.kv_heads;
  const int64_t first_key = heads_, first_value = heads_ + kv_heads;
  const Rows inputs = norm_.normed(space, pass.stream);
  const Heads heads{space.rows(space.heads, tokens, (first_value + kv_heads) * size), size};
  query_.encode(encoder, pass.form, inputs, heads.joined(0, heads_));
  key_.encode(encoder, pass.form, inputs, heads.joined(first_key, kv_heads));
  value_.encode(encoder, pass.form, inputs, heads.joined(first_value, kv_heads));
  if (query_norm_) query_norm_->encode(encoder, heads.of(0, heads_), heads.of(0, heads_));
  if (key_norm_) key_norm_->encode(encoder, heads.of(first_key, kv_heads), heads.of(first_key, kv_heads));
  rotation_.encode(encoder, {heads.of(0, first_value), pass.positions, {}, heads.of(0, first_value)});

  const Rows attended = space.rows(space.ups, tokens, heads_ * size);
  for (const Run& run : pass.runs) {
    const int64_t count = run.sequences.starts.shape[3];
    const auto own = [&](Rows rows) { return Heads{rows.part(run.first_token, count * run.tokens), size}; };
    const Heads given = own(heads.rows);
    metal::encode(encoder, StoreKvCall{given.of(first_key, kv_heads, count), given.of(first_value, kv_heads, count),
                                       cache_, run.sequences});
    metal::encode(encoder,
                  {given.of(0, heads_, count), cache_, run.sequences, options_, own(attended).of(0, heads_, count)},
                  pass.form);
  }
  output_.encode(encoder, pass.form, attended, pass.stream.tensor(), true);
}

FeedForwardLayer::FeedForwardLayer(Gpu& gpu, const FeedForwardStep& step)
    : norm_(gpu, step.norm),
      gate_(load_if_any<LinearLayer>(gpu, step.gate)),
      up_(gpu, step.up),
      down_(gpu, step.down),
      activation_(step.activation) {}

void FeedForwardLayer::encode(Workspace& space, const Pass& pass) const {
  const Rows inputs = norm_.normed(space, pass.stream);
  const auto project = [&](const LinearLayer& layer, Scratch& memory) {
    const Rows out = space.rows(memory, inputs.count, layer.rows());
    layer.encode(space.encoder, pass.form, inputs, out.tensor());
    return out;
  };
  const Rows ups = project(up_, space.ups);
  activate(space.encoder, activation_, gate_ ? std::optional(project(*gate_, space.gates)) : std::nullopt, ups);
  down_.encode(space.encoder, pass.form, ups, pass.stream.tensor(), true);
}

ExpertLayer::ExpertLayer(Gpu& gpu, const ExpertStep& step)
    : norm_(gpu, step.norm),
      router_(gpu, step.router),
      gate_(load_tiles(gpu, step.gate, step.experts())),
      up_(load_tiles(gpu, step.up, step.experts())),
      down_(load_tiles(gpu, step.down, step.experts())),
      used_(step.used),
      activation_(step.activation) {}

void ExpertLayer::encode(Workspace& space, const Pass& pass) const {
  Encoder& encoder = space.encoder;
  const int64_t tokens = pass.stream.count, width = pass.stream.columns;
  const Rows inputs = norm_.normed(space, pass.stream);
  const Tensor scores = space.rows(space.scores, tokens, router_.rows()).tensor();
  router_.encode(encoder, pass.form, inputs, scores);
  const Tensor shares = space.rows(space.shares, tokens, used_).tensor();
  const Tensor ids =
      dense(space.picks.reserve<int32_t>(encoder.gpu(), tokens * used_), DataType::kI32, shares.shape.sizes);
  metal::encode(encoder, TopKCall{scores, shares, ids});
  metal::encode(encoder, ScoresCall{.scores = shares, .is_causal = false, .takes_softmax = true, .out = shares});

  const Routing routing(encoder, ids, router_.rows(), pass.form, space.sorted);
  const auto slots = [&](Rows rows) { return dense(rows.data, kF32, {1, tokens, used_, rows.columns}); };
  const auto project = [&](const Tiles& experts, const ConstTensor& x, Scratch& memory) {
    const Rows out = space.rows(memory, tokens * used_, experts.shape()[2]);
    experts.multiply(encoder, {x, ids, {}, slots(out)}, routing);
    return out;
  };
  const ConstTensor shared{inputs.data, kF32, {1, tokens, used_, width}, {}, {0, width, 0, 1}};
  const Rows ups = project(up_, shared, space.ups);
  activate(encoder, activation_, project(gate_, shared, space.gates), ups);
  const Rows parts = project(down_, slots(ups), space.parts);
  const msl::MixArguments mix{
      encoder.view(slots(parts)), encoder.view(shares), encoder.view(pass.stream.tensor()), tokens, used_, width};
  encoder.dispatch({"mix_experts"}, mix, thread_grid(tokens * divide_up(width, 4)));
}

Layer load_layer(Gpu& gpu, const Step& step, const ExecutorOptions& options) {
  struct Loader {
    Gpu& gpu;
    const ExecutorOptions& options;

    Layer operator()(const AttentionStep& kind) const { return AttentionLayer(gpu, kind, options); }
    Layer operator()(const FeedForwardStep& kind) const { return FeedForwardLayer(gpu, kind); }
    Layer operator()(const ExpertStep& kind) const { return ExpertLayer(gpu, kind); }
  };
  return std::visit(Loader{gpu, options}, step);
}

}  // namespace quern::metal
