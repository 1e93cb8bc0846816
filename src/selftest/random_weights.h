#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "backends/plan.h"

namespace quern::test {

// A seeded source of matrices and vectors. Each matrix is aligned no better than its format promises and is followed
// by NaN bytes, so that a kernel that assumes more, or reads past the end, goes wrong.
class RandomWeights {
 public:
  explicit RandomWeights(uint64_t seed) : state_(seed << 40) {}

  // Every code and group scale occurs. The weights have a mean near 0 and a root mean square near `rms`.
  Matrix matrix(Format format, int64_t rows, int64_t columns, float rms);
  // All weights are the same number, as close to `value` as the format allows.
  Matrix constant_matrix(Format format, int64_t rows, int64_t columns, float value);
  // An F32 matrix with the given weights.
  Matrix float_matrix(std::span<const float> weights, int64_t columns);
  std::vector<float> vector(int64_t size, float mean, float deviation);

  // Keeps the data of all matrices alive, later ones included.
  [[nodiscard]] std::shared_ptr<const void> storage() const { return buffers_; }

 private:
  template <class Block>
  std::span<Block> allocate(Matrix& matrix);
  template <class Block>
  Block random_block(float rms);
  uint64_t bits();
  float unit_noise();

  uint64_t state_;
  std::shared_ptr<std::deque<std::vector<std::byte>>> buffers_ = std::make_shared<std::deque<std::vector<std::byte>>>();
};

}  // namespace quern::test
