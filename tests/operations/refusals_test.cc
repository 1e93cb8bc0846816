#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <limits>
#include <string>
#include <vector>

#include "quern/error.h"
#include "quern/operations.h"

namespace quern {
namespace {

using enum DataType;

constexpr Device kDevice{DeviceKind::kReference};

class Refusals : public testing::Test {
 protected:
  // Ones, aligned to 16.
  Tensor floats(const Shape& shape) { return tensor(shape, kF32, std::vector<float>(shape.elements(), 1)); }
  Tensor ints(const Shape& shape, std::vector<int32_t> values = {}) {
    values.resize(shape.elements());
    return tensor(shape, kI32, values);
  }
  Blocks blocks(const Shape& shape) { return {floats(shape).data, format_named("Q8_0"), shape, kDevice}; }
  KvCache cache(int64_t pages) {
    KvCache result{nullptr, CacheType::kF16, pages, 2, 8, kDevice};
    result.data = ints({static_cast<int64_t>(result.bytes() / 4)}).data;
    return result;
  }

  static Tensor changed(Tensor view, int64_t offset_bytes, const Shape& shape, const Extents& strides) {
    return {static_cast<char*>(view.data) + offset_bytes, view.type, shape, view.device, strides};
  }
  static Tensor as(DataType type, Tensor view) {
    view.type = type;
    return view;
  }

  // The call throws a message that starts with `wanted`, and changes no tensor that was made before it.
  template <class Call>
  void expect(const std::string& wanted, const Call& call) {
    const auto before = memory_;
    std::string message = "no error";
    try {
      call();
    } catch (const Error& error) {
      message = error.what();
    }
    EXPECT_EQ(message.substr(0, wanted.size()), wanted) << message;
    EXPECT_TRUE(std::equal(before.begin(), before.end(), memory_.begin())) << wanted;
  }

  std::deque<std::vector<char>> memory_;
  const Tensor x_ = floats({2, 4});
  const Tensor out_ = floats({2, 4});

 private:
  template <class T>
  Tensor tensor(const Shape& shape, DataType type, const std::vector<T>& values) {
    const auto* bytes = reinterpret_cast<const char*>(values.data());
    return {memory_.emplace_back(bytes, bytes + values.size() * sizeof(T)).data(), type, shape, kDevice};
  }
};

#define EXPECT_REFUSED(message, ...) expect(message, [&] { __VA_ARGS__; })

TEST_F(Refusals, OfViews) {
  EXPECT_REFUSED("silu: x is on cuda:1, but the call is on reference",
                 silu({x_.data, kF32, {2, 4}, {DeviceKind::kCuda, 1}}, out_));
  EXPECT_REFUSED("silu: x is I32, but must be F32, F16 or BF16", silu(as(kI32, x_), out_));
  EXPECT_REFUSED("silu: x is of an unknown type", silu(as(DataType{99}, x_), out_));
  EXPECT_REFUSED("silu: out is F64, which only the reference", silu({x_.data, kF64, {2}}, {out_.data, kF64, {2}}));
  EXPECT_REFUSED("silu: x has the shape [2, 4], but no data", silu({nullptr, kF32, {2, 4}, kDevice}, out_));
  EXPECT_REFUSED("silu: x is at 0x", silu(changed(x_, 2, {4}, {1}), out_));
  EXPECT_REFUSED("silu: the strides of x span more than 2^56 bytes",
                 silu(changed(x_, 0, {2, 4}, {std::numeric_limits<int64_t>::min(), 1}), out_));
  Tensor bad = x_;
  bad.shape.sizes[1] = -4;
  EXPECT_REFUSED("silu: x: the shape [2, -4] has a negative size", silu(bad, out_));
  bad.shape.rank = 5;
  EXPECT_REFUSED("silu: x has rank 5", silu(bad, out_));
  EXPECT_REFUSED("add: b has the shape [3], which doesn't broadcast to [2, 4]", add(x_, floats({3}), out_));
  EXPECT_REFUSED("add: a has the shape [1, 2, 4], which doesn't broadcast", add(floats({1, 2, 4}), x_, out_));
}

TEST_F(Refusals, OfOverlaps) {
  EXPECT_REFUSED("silu: out overlaps itself, with the shape [2, 4] and the strides [0, 1]",
                 silu(x_, changed(out_, 0, {2, 4}, {0, 1})));
  EXPECT_REFUSED("silu: out overlaps itself", silu(x_, changed(out_, 0, {2, 4}, {3, 1})));
  EXPECT_REFUSED("silu: out overlaps x", silu(changed(x_, 4, {7}, {1}), changed(x_, 0, {7}, {1})));
  EXPECT_REFUSED("add: out overlaps b", add(x_, changed(out_, 0, {4}, {1}), out_));
  EXPECT_REFUSED("copy: out overlaps x", copy(changed(x_, 0, {2, 2}, {1, 2}), changed(x_, 0, {2, 2}, {2, 1})));
  EXPECT_REFUSED("copy: out overlaps x", copy(as(kF16, x_), x_));
  EXPECT_REFUSED("top_k: values overlaps indexes", top_k(x_, out_, as(kI32, out_)));
  EXPECT_REFUSED("top_k: values overlaps x", top_k(x_, x_, ints({2, 4})));
}

TEST_F(Refusals, SpareInterleavedViewsAndWorkInPlace) {
  const Tensor even = changed(x_, 0, {2, 2}, {4, 2});
  add(even, even, changed(x_, 4, {2, 2}, {4, 2}));
  scale(changed(x_, 0, {1, 8}, {77, 1}), 3, changed(x_, 0, {1, 8}, {8, 1}));
  const auto* values = static_cast<const float*>(x_.data);
  EXPECT_EQ(std::vector(values, values + 8), (std::vector<float>{3, 6, 3, 6, 3, 6, 3, 6}));
}

TEST_F(Refusals, SpareEmptyTensorsWithNoData) {
  const Tensor empty{nullptr, kF32, {0, 32}, kDevice};
  EXPECT_NO_THROW(softmax(empty, empty));
  EXPECT_NO_THROW(get_rows(blocks({3, 32}), ints({0}), empty));
  EXPECT_NO_THROW(matmul(Weights(blocks({32, 32}), kDevice), empty, empty));
  EXPECT_NO_THROW(concat({}, 0, empty));
  EXPECT_REFUSED("rms_norm: epsilon is -1", rms_norm(empty, empty, {.epsilon = -1}));
}

TEST_F(Refusals, OfBlocksAndIds) {
  const Tensor rows = floats({2, 32});
  EXPECT_REFUSED("dequantize: blocks has 4 columns, but a block of Q8_0 holds 32", dequantize(blocks({2, 4}), out_));
  EXPECT_REFUSED("dequantize: out has the shape [2, 4], but must be [2, 32]", dequantize(blocks({2, 32}), out_));
  Blocks bad = blocks({2, 32});
  bad.strides[0] = 35;
  EXPECT_REFUSED("dequantize: blocks has a stride of 35 bytes, but Q8_0 is aligned to 2", dequantize(bad, rows));
  bad.format = Format{9999};
  EXPECT_REFUSED("dequantize: blocks has the unknown format 9999", dequantize(bad, rows));
  EXPECT_REFUSED("dequantize: out overlaps blocks",
                 dequantize({rows.data, format_named("Q8_0"), {2, 32}, kDevice}, rows));
  EXPECT_REFUSED("get_rows: an id is 3, but there are 3 rows", get_rows(blocks({3, 32}), ints({2}, {0, 3}), rows));
  EXPECT_REFUSED("get_rows: an id is -1", get_rows(blocks({3, 32}), ints({2}, {0, -1}), rows));
  EXPECT_REFUSED("get_rows: ids is F32, but must be I32 or I64", get_rows(blocks({3, 32}), floats({2}), rows));
  EXPECT_REFUSED("get_rows: table has the shape [32], but its rank must be 2", get_rows(blocks({32}), ints({2}), rows));
}

TEST_F(Refusals, OfRowOptions) {
  EXPECT_REFUSED("rms_norm: epsilon is -1, but must not be negative", rms_norm(x_, out_, {.epsilon = -1}));
  EXPECT_REFUSED("layer_norm: gain has the shape [3], but must be [4]", layer_norm(x_, out_, {.gain = floats({3})}));
  EXPECT_REFUSED("softmax: scale is nan, but must be finite", softmax(x_, out_, {.scale = NAN}));
  EXPECT_REFUSED("softmax: mask has the shape [3, 4]", softmax(x_, out_, {.mask = floats({3, 4})}));
  EXPECT_REFUSED("causal_mask: past is -1, but must be from 0 to 2147483647", causal_mask(x_, -1, out_));
  EXPECT_REFUSED("alibi: max_bias is -8", alibi(x_, -8, 0, out_));
  EXPECT_REFUSED("top_k: x has 4 columns, which is fewer than the 5", top_k(x_, floats({2, 5}), ints({2, 5})));
  EXPECT_REFUSED("top_k: indexes has the shape [2, 2], but must be [2, 3]", top_k(x_, floats({2, 3}), ints({2, 2})));
  EXPECT_REFUSED("argmax: x has 0 columns", argmax(floats({2, 0}), ints({2})));
  EXPECT_REFUSED("argmax: x has 2147483648 columns", argmax(changed(x_, 0, {int64_t{1} << 31}, {0}), ints({})));
}

TEST_F(Refusals, OfRope) {
  const Tensor heads = floats({2, 1, 6});
  const auto turn = [&](const RopeOptions& options) { rope(heads, ints({2}, {1, 2}), heads, options); };
  EXPECT_REFUSED("rope: x has the shape [2, 4], but its rank must be 3 to 4", rope(x_, ints({2}), out_));
  EXPECT_REFUSED("rope: positions has the shape [3], which doesn't broadcast to [2]", rope(heads, ints({3}), heads));
  EXPECT_REFUSED("rope: 3 elements of a head are to be rotated", turn({.rotated = 3}));
  EXPECT_REFUSED("rope: rotated is 8, but must be from 0 to 6", turn({.rotated = 8}));
  EXPECT_REFUSED("rope: base is 0, but must be positive", turn({.base = 0}));
  EXPECT_REFUSED("rope: scaling is inf", turn({.scaling = INFINITY}));
  EXPECT_REFUSED("rope: YaRN's original_context is 0", turn({.yarn = Yarn{}}));
  EXPECT_REFUSED("rope: YaRN's beta_fast is 1, which is below its beta_slow, 2", turn({.yarn = Yarn{64, 1, 2}}));
  EXPECT_REFUSED("rope: frequency_factors has the shape [6], but must be [3]",
                 turn({.frequency_factors = floats({6})}));
}

TEST_F(Refusals, OfCopies) {
  EXPECT_REFUSED("copy: x is I32 and out is F32, but only floats are converted", copy(as(kI32, x_), out_));
  EXPECT_REFUSED("repeat: out has the shape [2, 4], which isn't a multiple of x's, [3]", repeat(floats({3}), out_));
  EXPECT_REFUSED("repeat: out has the shape [2, 4], which isn't a multiple of x's, [0]", repeat(floats({0}), out_));
  const Tensor zeros = as(kF32, ints({2, 3}));
  const auto join = [&](const ConstTensor& second, int dimension) {
    concat(std::vector<ConstTensor>{zeros, second}, dimension, out_);
  };
  EXPECT_REFUSED("concat: dimension is 2, but must be from -2 to 1", join(zeros, 2));
  EXPECT_REFUSED("concat: part 1 has the shape [2, 3], which doesn't fit at 3 along dimension 1 of [2, 4]",
                 join(zeros, -1));
  EXPECT_REFUSED("concat: the parts add up to 3 along dimension 1, but out has 4", join(floats({2, 0}), 1));
  EXPECT_REFUSED("concat: out overlaps a part", join(changed(out_, 0, {2, 1}, {4, 1}), 1));
  EXPECT_NO_THROW(join(changed(out_, 12, {2, 1}, {4, 1}), 1));  // which is in its place already
}

TEST_F(Refusals, OfProducts) {
  const Weights weights(blocks({4, 128}), kDevice);
  const Weights experts(blocks({2, 4, 32}), kDevice);
  const Tensor x = floats({2, 128});
  EXPECT_REFUSED("Weights: blocks has the shape [32], but its rank must be 2 to 4", Weights(blocks({32}), kDevice));
  EXPECT_REFUSED("Weights: the number of rows is 2147483648", Weights(blocks({int64_t{1} << 31, 0}), kDevice));
  EXPECT_REFUSED("matmul: x has 100 columns, but the weights have 128", matmul(weights, floats({2, 100}), out_));
  EXPECT_REFUSED("matmul: out has the shape [2, 5], but must be [2, 4]", matmul(weights, x, floats({2, 5})));
  EXPECT_REFUSED("matmul: bias has the shape [1], but the weights have 4 rows",
                 matmul(weights, x, out_, {floats({1})}));
  EXPECT_REFUSED("matmul: out overlaps x", matmul(weights, x, changed(x, 0, {2, 4}, {128, 1})));
  EXPECT_REFUSED("matmul: the weights are on reference, but the call is on cpu",
                 matmul(weights, {x.data, kF32, x.shape}, {out_.data, kF32, out_.shape}));
  EXPECT_REFUSED("matmul: x has the shape [3, 1, 32], whose batch dimensions aren't multiples",
                 matmul(experts, floats({3, 1, 32}), floats({3, 1, 4})));

  const Tensor slots = floats({2, 1, 4});
  EXPECT_REFUSED("expert_matmul: experts has the shape [4, 128]", expert_matmul(weights, x, ints({2, 1}), slots));
  EXPECT_REFUSED("expert_matmul: an id is 2, but there are 2 experts",
                 expert_matmul(experts, floats({2, 32}), ints({2, 1}, {1, 2}), slots));
  EXPECT_REFUSED("expert_matmul: x has the shape [2, 3, 32], but ids has 2 tokens of 1 slots",
                 expert_matmul(experts, floats({2, 3, 32}), ints({2, 1}), slots));
}

TEST_F(Refusals, OfCaches) {
  const auto bytes = [](int64_t pages, int kv_heads, int head_size) {
    return KvCache{nullptr, CacheType::kF16, pages, kv_heads, head_size, kDevice}.bytes();
  };
  EXPECT_EQ(bytes(3, 2, 8), 3 * bytes(1, 2, 8));
  EXPECT_REFUSED("KvCache: the cache's head_size is 257, but must be from 1 to 256", bytes(1, 1, 257));
  EXPECT_REFUSED("KvCache: the cache's kv_heads is 0", bytes(1, 0, 64));
  EXPECT_REFUSED("KvCache: the cache's number of pages is -1", bytes(-1, 1, 64));

  KvCache pool = cache(2);
  const Tensor keys = floats({1, 2, 2, 8});
  const auto store = [&](int32_t second_page, int32_t start) {
    store_kv(keys, keys, pool, {ints({1, 2}, {0, second_page}), ints({1}, {start})});
  };
  EXPECT_REFUSED("store_kv: pages[0, 1] is 2, but the cache has 2 pages", store(2, 63));
  EXPECT_REFUSED("store_kv: sequence 0 has 129 positions, but its 2 pages hold 128", store(1, 127));
  EXPECT_REFUSED("store_kv: a sequence's start is -1", store(1, -1));
  EXPECT_NO_THROW(store(-1, 62));  // which stays in the first page
  EXPECT_REFUSED("store_kv: values has the shape [2, 4], but must be [1, 2, 2, 8]",
                 store_kv(keys, x_, pool, {ints({1, 1}), ints({1})}));
  pool.data = static_cast<char*>(pool.data) + 8;
  EXPECT_REFUSED("store_kv: the cache is at 0x", store(1, 0));
}

TEST_F(Refusals, OfAttention) {
  const KvCache pool = cache(1);
  const Sequences sequences{ints({1, 2}, {0, 7}), ints({1})};
  const auto attend = [&](const Tensor& queries, const AttentionOptions& options = {}) {
    attention(queries, pool, sequences, queries, options);
  };
  const Tensor queries = floats({1, 3, 4, 8});
  EXPECT_REFUSED("attention: the queries' heads have 4 elements, but the cache's have 8", attend(floats({1, 1, 2, 4})));
  EXPECT_REFUSED("attention: the queries have 3 heads, which isn't a multiple of the cache's 2",
                 attend(floats({1, 1, 3, 8})));
  EXPECT_REFUSED("attention: pages has the shape [1, 2], but must be [2, 2]", attend(floats({2, 1, 2, 8})));
  EXPECT_REFUSED("attention: window is -1", attend(queries, {.window = -1}));
  EXPECT_REFUSED("attention: soft_cap is -30", attend(queries, {.soft_cap = -30}));
  EXPECT_REFUSED("attention: mask has the shape [2, 9], which doesn't broadcast to [1, 4, 3, 9]",
                 attend(queries, {.mask = floats({2, 9})}));
  EXPECT_REFUSED("attention: sinks has the shape [2], but must be [4]", attend(queries, {.sinks = floats({2})}));
  EXPECT_REFUSED("attention: a sequence's length is -2", attend(queries, {.lengths = ints({1}, {-2})}));
  EXPECT_REFUSED("attention: pages[0, 1] is 7", attend(queries, {.causal = false, .lengths = ints({1}, {65})}));
  EXPECT_REFUSED("attention: out overlaps the cache", attend({pool.data, kF32, {1, 1, 2, 8}, kDevice}));
}

}  // namespace
}  // namespace quern
