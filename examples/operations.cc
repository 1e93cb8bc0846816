// Normalizes two tokens, and multiplies them by a matrix of Q8_0 blocks.
#include <cstdint>
#include <iostream>
#include <vector>

#include "quern/operations.h"

// 32 weights, each of which is scale * code.
struct Q8Block {
  uint16_t scale = 0x3C00;  // 1 in F16
  int8_t codes[32] = {};
};

int main() try {
  constexpr int kTokens = 2, kRows = 3, kColumns = 32;
  std::vector<Q8Block> blocks(kRows);  // usually from a GGUF file
  for (int row = 0; row < kRows; ++row) blocks[row].codes[0] = static_cast<int8_t>(row + 1);
  const quern::Device cpu;
  const quern::Weights weights({blocks.data(), quern::format_named("Q8_0"), {kRows, kColumns}, cpu}, cpu);

  std::vector<float> inputs(kTokens * kColumns, 5), outputs(kTokens * kRows);
  const quern::Tensor x{inputs.data(), quern::DataType::kF32, {kTokens, kColumns}, cpu};
  const quern::Tensor y{outputs.data(), quern::DataType::kF32, {kTokens, kRows}, cpu};
  quern::rms_norm(x, x, {.epsilon = 1e-6F});  // in place
  quern::matmul(weights, x, y);

  for (const float output : outputs) std::cout << output << '\n';  // 1, 2, 3, 1, 2, 3
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
