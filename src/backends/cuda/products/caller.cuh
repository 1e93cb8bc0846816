// Reading and writing the caller's tensors in a stand-alone product.
#pragma once

#include "backends/cuda/experts/ids.cuh"
#include "backends/cuda/products/caller.h"
#include "backends/cuda/products/inputs.cuh"

namespace quern::cuda {

// It is -1 for an unused block.
__device__ inline int matrix_of(const CallerProduct& product, int block) {
  const bool is_unsorted = product.ids.data != nullptr && product.block_members == nullptr;
  return is_unsorted ? max(0, expert_of(product.ids, product.matrices, block)) : product.block_matrices[block];
}

class CallerToken {
 public:
  __device__ CallerToken(const CallerProduct& product, int block, int member) : product_(product) {
    const int run = static_cast<int>(product.out.shape[2]);
    int outer = 0, inner, index;
    if (product.ids.data == nullptr) {
      const int matrix = block / product.block_matrices.run;
      index = block % product.block_matrices.run * product.block_tokens + member;
      const int share = index / run;
      exists_ = share < product.outer_shares * product.inner_shares;
      outer = matrix / product.inner_matrices * product.outer_shares + share / product.inner_shares;
      inner = matrix % product.inner_matrices * product.inner_shares + share % product.inner_shares;
    } else {
      index = product.block_members != nullptr ? product.block_members[int64_t{block} * product.block_tokens + member]
                                               : block;
      exists_ = index >= 0;
      has_bad_id_ = exists_ && expert_of(product.ids, product.matrices, index) < 0;
      inner = index / run;
    }
    const auto offset = [&](const Extents& strides) {
      return outer * strides[0] + inner * strides[1] + index % run * strides[2];
    };
    input_ = offset(product.x.strides);
    output_ = offset(product.out.strides);
  }

  [[nodiscard]] __device__ bool exists() const { return exists_; }
  [[nodiscard]] __device__ int64_t output() const { return output_; }

  // Element i gets four inputs from column(i) on, with zeros past the row's end.
  template <int kCount, class Column>
  __device__ __forceinline__ void read(float4 (&values)[kCount], Column column) const {
    const ConstTensor& x = product_.x;
    const int columns = product_.columns;
    Elements<4> runs[kCount];
    if (product_.has_aligned_input) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) runs[i].fetch(x.data, x.type, input_ + min(column(i), columns - 4));
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      float v[4] = {};
      if (!product_.has_aligned_input) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          if (column(i) + j < columns) v[j] = load_float(x.data, x.type, input_ + (column(i) + j) * x.strides[3]);
        }
      } else if (column(i) < columns) {
        runs[i].widen(x.type, v);
      }
      values[i] = {has_bad_id_ ? NAN : v[0], v[1], v[2], v[3]};
    }
  }

 private:
  const CallerProduct& product_;
  int64_t input_, output_;
  bool exists_, has_bad_id_ = false;
};

// A pair of rows of one matrix, and how their sums become outputs.
class CallerRows {
 public:
  __device__ CallerRows(const CallerProduct& product, int matrix, int pair) : product_(product), row_(2 * pair) {
    factors_ = __ldg(product.matrix.pair(pair, matrix));
    const ConstTensor& bias = product.bias;
    if (bias.data == nullptr) return;
    const int64_t offset =
        matrix / product.inner_matrices * bias.strides[1] + matrix % product.inner_matrices * bias.strides[2];
    if (row_ < product.rows) factors_.z = load_float(bias.data, bias.type, offset + row_ * bias.strides[3]);
    if (row_ + 1 < product.rows) factors_.w = load_float(bias.data, bias.type, offset + (row_ + 1) * bias.strides[3]);
  }

  [[nodiscard]] __device__ bool are_neighbours() const {
    return product_.has_aligned_output && row_ + 1 < product_.rows;
  }

  // `output` is the token's.
  __device__ void store_neighbours(int64_t output, float2 sums, float input_factor) const {
    const float2 results = finish_pair(sums, input_factor, factors_);
    const Tensor& out = product_.out;
    float earlier[2] = {};
    if (product_.accumulate) load_floats(out.data, out.type, output + row_, earlier);
    store_floats<2>(out.data, out.type, output + row_, {earlier[0] + results.x, earlier[1] + results.y});
  }

  __device__ void store_apart(int64_t output, float2 sums, float input_factor) const {
    const float2 results = finish_pair(sums, input_factor, factors_);
    const Tensor& out = product_.out;
#pragma unroll 1
    for (int row = row_; row < min(row_ + 2, product_.rows); ++row) {
      const int64_t offset = output + row * out.strides[3];
      const float earlier = product_.accumulate ? load_float(out.data, out.type, offset) : 0;
      store_float(out.data, out.type, offset, earlier + (row == row_ ? results.x : results.y));
    }
  }

  __device__ void store(int64_t output, float2 sums) const {
    are_neighbours() ? store_neighbours(output, sums, 1) : store_apart(output, sums, 1);
  }

 private:
  const CallerProduct& product_;
  int row_;
  float4 factors_;
};

}  // namespace quern::cuda
