#include <gmock/gmock.h>

#include <cmath>
#include <numeric>
#include <utility>

#include "backends/cpu/each_target.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/weights.h"
#include "selftest/random_weights.h"

namespace quern::test {
namespace {

using Floats = std::vector<float>;

// The first panel of a matrix, in exactly the memory that the kernels may touch.
class PackedPanel {
 public:
  PackedPanel(const cpu::Kernels& kernels, const Matrix& matrix)
      : format_(kernels.for_format(matrix.format)), rows_(kernels.panel_rows), columns_(matrix.columns) {
    const ptrdiff_t tile_bytes = format_.block_bytes * (matrix.columns / format_info(matrix.format).block_weights);
    panel_ = {memory_.reserve<std::byte>(cpu::kPanelTiles * tile_bytes), tile_bytes};
    for (int tile = 0; tile < cpu::kPanelTiles; ++tile) {
      format_.pack_tile(cpu::source_of(matrix), tile * kernels.tile_rows, panel_.row(tile));
    }
  }

  [[nodiscard]] Floats row(int index) const {
    const int tile_rows = rows_ / cpu::kPanelTiles;
    Floats weights(columns_);
    format_.read_row(panel_.row(index / tile_rows), index % tile_rows, weights);
    return weights;
  }

  // [token][row] from [token][column].
  [[nodiscard]] Floats times(std::span<const float> inputs) const {
    const int tokens = static_cast<int>(inputs.size() / columns_);
    const auto chunk_bytes = static_cast<ptrdiff_t>(format_.coding.chunk_bytes);
    cpu::Buffer memory;
    const cpu::Strided<std::byte> coded{
        memory.reserve<std::byte>(cpu::divide_up(columns_, cpu::kChunkColumns) * tokens * chunk_bytes),
        tokens * chunk_bytes};
    for (int token = 0; token < tokens; ++token) {
      format_.coding.encode(inputs.subspan(token * columns_, columns_), coded.from(0, token * chunk_bytes));
    }
    Floats sums(tokens * rows_, NAN);
    format_.multiply({.panel = panel_, .columns = columns_, .inputs = coded, .tokens = tokens, .sums = sums.data()});
    return sums;
  }

 private:
  cpu::FormatKernels format_;
  int rows_, columns_;
  cpu::Buffer memory_;
  cpu::Panel panel_{};
};

Floats exact_row(const Matrix& matrix, int row) {
  Floats weights(matrix.columns);
  dequantize(matrix.format, matrix.row(row), weights);
  return weights;
}

double exact_dot(std::span<const float> weights, const float* inputs) {
  return std::inner_product(weights.begin(), weights.end(), inputs, 0.0, std::plus(), std::multiplies<double>());
}

// The usual scheme: 8 bits, with a scale for each block of the weights, or for each 32 if blocks are smaller.
Floats rounded_by_blocks(Floats inputs, int block) {
  for (size_t start = 0; start < inputs.size(); start += block) {
    const std::span values(&inputs[start], block);
    float step = 0;
    for (const float value : values) step = std::max(step, std::abs(value) / 127);
    for (float& value : values) value = std::round(value / step) * step;
  }
  return inputs;
}

class CpuKernels : public OnEachTarget {
 protected:
  static const cpu::Kernels& kernels() { return cpu::kernels_for(target()); }

  // Calls check(matrix, panel) for each format, with rows of one block and rows that end inside a chunk if they can.
  template <class Check>
  void for_each_matrix(const Check& check) {
    for (const FormatInfo& format : all_formats()) {
      for (const int columns : {format.block_weights, cpu::round_up(601, format.block_weights)}) {
        SCOPED_TRACE(testing::Message() << format.name << " with " << columns << " columns");
        const Matrix matrix = random_.matrix(format.format, kernels().panel_rows, columns, 1);
        check(matrix, PackedPanel(kernels(), matrix));
      }
    }
  }

  RandomWeights random_{1};
};

TEST_P(CpuKernels, PackWithoutLossOrGrowth) {
  for_each_matrix([&](const Matrix& matrix, const PackedPanel& panel) {
    EXPECT_LE(kernels().for_format(matrix.format).block_bytes,
              1.04 * kernels().tile_rows * format_info(matrix.format).block_bytes);
    for (int row = 0; row < matrix.rows; ++row) ASSERT_EQ(panel.row(row), exact_row(matrix, row)) << "row " << row;
  });
}

TEST_P(CpuKernels, GiveATokenTheSameBitsAmongAnyNumber) {
  constexpr int kTokens = 14;
  for_each_matrix([&](const Matrix& matrix, const PackedPanel& panel) {
    const Floats inputs = random_.vector(kTokens * matrix.columns, 0, 1);
    Floats alone;
    for (int tokens = 1; tokens <= kTokens; ++tokens) {
      const auto some = std::span(inputs).first(tokens * matrix.columns);
      const Floats last = panel.times(some.last(matrix.columns));
      alone.insert(alone.end(), last.begin(), last.end());
      ASSERT_EQ(panel.times(some), alone) << tokens << " tokens";
    }
  });
}

TEST_P(CpuKernels, RoundInputsMoreFinelyThanByBlocks) {
  constexpr int kTokens = 64;
  constexpr int kColumns = 1024;
  for (const FormatInfo& format : all_formats()) {
    if (format.block_weights == 1) continue;
    const Matrix matrix = random_.matrix(format.format, kernels().panel_rows, kColumns, 1);
    // Products of two numbers have the long tail that a model's activations have.
    Floats inputs = random_.vector(kTokens * kColumns, 0, 1);
    const Floats factors = random_.vector(kTokens * kColumns, 0, 1);
    std::transform(inputs.begin(), inputs.end(), factors.begin(), inputs.begin(), std::multiplies());
    const Floats rounded = rounded_by_blocks(inputs, std::max(format.block_weights, 32));
    const Floats sums = PackedPanel(kernels(), matrix).times(inputs);
    double ours = 0;
    double usual = 0;
    for (int row = 0; row < matrix.rows; ++row) {
      const Floats weights = exact_row(matrix, row);
      for (int token = 0; token < kTokens; ++token) {
        const double exact = exact_dot(weights, &inputs[token * kColumns]);
        ours += std::pow(sums[token * matrix.rows + row] - exact, 2);
        usual += std::pow(exact_dot(weights, &rounded[token * kColumns]) - exact, 2);
      }
    }
    EXPECT_LT(ours, 0.85 * usual) << format.name;
  }
}

// Blocks of one repeated byte reach the lowest and highest codes, and equal inputs all round to the largest integer.
TEST_P(CpuKernels, KeepTheLargestIntegerSumsInRange) {
  constexpr int kColumns = 512;
  for (const FormatInfo& format : all_formats()) {
    for (const int byte : {0x00, 0x7f, 0x80, 0xff}) {
      Matrix matrix = random_.matrix(format.format, 1, kColumns, 1);
      std::vector<std::byte> bytes(matrix.data, matrix.data + matrix.bytes());
      matrix.data = bytes.data();
      // Each byte is replaced unless that makes a scale vanish or leave the usual range.
      for (int i = 0; i < format.block_bytes; ++i) {
        const std::byte before = std::exchange(bytes[i], static_cast<std::byte>(byte));
        Floats block(format.block_weights);
        dequantize(format.format, bytes.data(), block);
        const double size = std::sqrt(exact_dot(block, block.data()));
        if (!(size > 1e-3 && size < 1e6)) bytes[i] = before;
      }
      for (size_t i = format.block_bytes; i < bytes.size(); ++i) bytes[i] = bytes[i - format.block_bytes];

      const Floats weights = exact_row(matrix, 0);
      const double bound = 1e-5 * std::sqrt(exact_dot(weights, weights.data()) * kColumns);
      for (const float input : {1.0F, -1.0F}) {
        const Floats inputs(kColumns, input);
        EXPECT_NEAR(PackedPanel(kernels(), matrix).times(inputs)[0], exact_dot(weights, inputs.data()), bound)
            << format.name << " of bytes " << byte << " times " << input;
      }
    }
  }
}

TEST_P(CpuKernels, PassOnANanAmongTheInputs) {
  for_each_matrix([&](const Matrix& matrix, const PackedPanel& panel) {
    Floats inputs = random_.vector(matrix.columns, 0, 1);
    inputs[inputs.size() / 3] = NAN;
    EXPECT_THAT(panel.times(inputs), testing::Each(testing::IsNan()));
  });
}

TEST_P(CpuKernels, GiveFiniteSumsForSubnormalInputs) {
  for_each_matrix([&](const Matrix& matrix, const PackedPanel& panel) {
    EXPECT_THAT(panel.times(Floats(matrix.columns, 1e-42F)), testing::Each(testing::FloatNear(0, 1e-30F)));
  });
}

INSTANTIATE_TEST_SUITE_P(, CpuKernels, OnEachTarget::all(), OnEachTarget::label);

}  // namespace
}  // namespace quern::test
