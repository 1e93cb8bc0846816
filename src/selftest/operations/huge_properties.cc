// Dense tensors of more than 2^31 elements. Only a few rows are set and checked, and the rest is whatever memory held.
#include <fmt/core.h>

#include <array>

#include "quern/operations.h"
#include "selftest/operations/properties.h"
#include "selftest/random_weights.h"

namespace quern::test {
namespace {

constexpr int64_t kColumns = 4096, kRowsIn2To31 = (int64_t{1} << 31) / kColumns, kRows = kRowsIn2To31 + 3;
constexpr std::array<int64_t, 5> kCheckedRows = {0, kRowsIn2To31 / 2, kRowsIn2To31 - 1, kRowsIn2To31, kRows - 1};

// convert(blocks, out) gives F16 of all the blocks' weights.
void check_huge(Case& test, Format format, const std::function<void(const Blocks&, const Tensor&, Stream)>& convert) {
  if (test.device().kind == DeviceKind::kReference) throw Skipped("the reference would take minutes");
  Workbench& workbench = test.workbench();
  const size_t row_bytes = format_info(format).bytes(kColumns), out_row_bytes = kColumns * sizeof(Half);
  const Workbench::Memory memory = test.rig().allocate_or_skip(kRows * (row_bytes + out_row_bytes));
  std::byte *const from = memory.get(), *const to = from + kRows * row_bytes;
  RandomWeights random(test.random.bits());
  const Matrix rows = random.matrix(format, kCheckedRows.size(), kColumns, 1);
  std::vector<std::byte> actual(out_row_bytes, std::byte{0xff}), expected(out_row_bytes);
  for (int64_t i = 0; i < rows.rows; ++i) {
    workbench.copy(from + kCheckedRows[i] * row_bytes, rows.row(i), row_bytes);
    workbench.copy(to + kCheckedRows[i] * out_row_bytes, actual.data(), out_row_bytes);
  }

  const Shape shape{kRows, kColumns};
  convert({from, format, shape, test.device()}, {to, DataType::kF16, shape, test.device()}, workbench.stream());

  constexpr Device kReference{DeviceKind::kReference};
  for (int64_t i = 0; i < rows.rows; ++i) {
    workbench.copy(actual.data(), to + kCheckedRows[i] * out_row_bytes, out_row_bytes);
    workbench.wait();
    dequantize({rows.row(i), format, {kColumns}, kReference},
               {expected.data(), DataType::kF16, {kColumns}, kReference});
    for (size_t at = 0; at < out_row_bytes; at += sizeof(Half)) {
      if (reference::load(DataType::kF16, &actual[at]) == reference::load(DataType::kF16, &expected[at])) continue;
      throw Failure(fmt::format("element {} is wrong", kCheckedRows[i] * kColumns + at / sizeof(Half)));
    }
  }
}

}  // namespace

void add_huge_properties(Properties& properties) {
  properties.push_back({"dequantize", "huge", 1, [](Case& test) {
                          check_huge(test, Q8_0::kFormat, [](const Blocks& blocks, const Tensor& out, Stream stream) {
                            dequantize(blocks, out, stream);
                          });
                        }});
  properties.push_back({"copy", "huge", 1, [](Case& test) {
                          check_huge(test, F16::kFormat, [](const Blocks& blocks, const Tensor& out, Stream stream) {
                            copy({blocks.data, DataType::kF16, blocks.shape, blocks.device}, out, stream);
                          });
                        }});
}

}  // namespace quern::test
