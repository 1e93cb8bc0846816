// dequantize and get_rows, which are exact.
#include <cmath>

#include "quern/operations.h"
#include "selftest/operations/properties.h"

namespace quern::test {
namespace {

constexpr int64_t kUsualWeights = 60'000;

int64_t random_columns(Case& test, Format format) {
  const int block = format_info(format).block_weights;
  return test.random.one_in(40) ? 0 : block * test.random.size(16'384 / block);
}

// Now and then any bits at all, with scales that are subnormal, infinite or NaN.
BlockArray any_blocks(Case& test, Format format, const Shape& shape) {
  if (!test.random.one_in(4)) return random_blocks(test, format, shape);
  std::vector<std::byte> bytes(format_info(format).bytes(shape.elements()));
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(test.random.bits());
  return test.blocks("random bytes", format, shape, bytes);
}

void check_dequantize(Case& test, const BlockArray& blocks, DataType type) {
  const Array& out = test.output("out", type, blocks.on_device.shape);
  test.run([&](const Side& on) { dequantize(on(blocks), on(out), on.stream); });
  test.expect_exact(out);
}

struct LookUp {
  LookUp(Case& test, Format format, const Shape& shape, int64_t rows)
      : table(any_blocks(test, format, {rows, columns_of(shape)})),
        // The last row is the one that NaN bytes follow.
        ids(test.ids("ids", without_columns(shape),
                     [&](int64_t) { return test.random.one_in(8) ? rows - 1 : test.random.between(0, rows - 1); })),
        out(test.output("out", test.float_type(), shape)) {}

  void operator()(const Side& on) const { get_rows(on(table), on(ids), on(out), on.stream); }

  BlockArray table;
  Array &ids, &out;
};

void check_get_rows(Case& test, Format format, const Shape& shape, int64_t rows) {
  const LookUp look_up(test, format, shape, rows);
  test.run(look_up);
  test.expect_exact(look_up.out);
}

void check_bad_id(Case& test) {
  constexpr int64_t kRows = 5, kIds = 7, kColumns = 256;
  const LookUp look_up(test, any_format(test), {kIds, kColumns}, kRows);
  const int64_t bad = test.random.between(0, kIds - 1);
  test.spoil(look_up.ids, bad, bad_id(test, look_up.ids, kRows));
  if (!test.run_spoilt(look_up)) return;
  std::fill_n(&look_up.out.expected[bad * kColumns], kColumns, NAN);
  test.expect_exact(look_up.out);
}

}  // namespace

void add_block_properties(Properties& properties) {
  for (const FormatInfo& info : all_formats()) {
    const std::string name(info.name);
    const Format format = info.format;
    properties.push_back({"dequantize", name, 16, [=](Case& test) {
                            const Shape shape = test.random.shape(random_columns(test, format), kUsualWeights);
                            const BlockArray blocks = any_blocks(test, format, shape);
                            check_dequantize(test, blocks, test.float_type());
                          }});
    properties.push_back({"dequantize", name + "_every_code", 1,
                          [=](Case& test) { check_dequantize(test, every_code(test, format), DataType::kF32); }});
    properties.push_back({"get_rows", name, 10, [=](Case& test) {
                            const int64_t columns = random_columns(test, format);
                            const Shape shape = test.random.shape(columns, kUsualWeights);
                            check_get_rows(test, format, shape, test.random.size(kUsualWeights / (columns + 1)));
                          }});
  }
  properties.push_back({"dequantize", "many_rows", 3, [](Case& test) {
                          const BlockArray blocks = random_blocks(test, format_named("F16"), many_rows(test, 3));
                          check_dequantize(test, blocks, test.float_type());
                        }});
  properties.push_back({"get_rows", "many_rows", 3, [](Case& test) {
                          check_get_rows(test, format_named("F16"), many_rows(test, 3), kPastGridLimit);
                        }});
  properties.push_back({"dequantize", "huge_strides", 6, [](Case& test) {
                          const BlockArray blocks = random_blocks(test, any_format(test), far_apart(test, 512));
                          check_dequantize(test, blocks, test.float_type());
                        }});
  properties.push_back({"get_rows", "huge_strides", 6,
                        [](Case& test) { check_get_rows(test, any_format(test), far_apart(test, 512), 2); }});
  properties.push_back({"get_rows", "bad_ids", 12, check_bad_id});
}

}  // namespace quern::test
