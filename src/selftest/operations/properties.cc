#include "selftest/operations/properties.h"

#include <algorithm>

#include "selftest/random_weights.h"

namespace quern::test {
namespace {

constexpr int64_t kUsualElements = 60'000;

bool lacks_an_index(const Matrix& matrix) {
  bool lacks = false;
  visit_format(matrix.format, [&]<class Block>(std::type_identity<Block>) {
    if constexpr (Block::kClass == CodeClass::kCodebook) {
      std::vector<bool> occurs(1 << Block::Codebook::kIndexBits);
      for (const Block& block : std::span(reinterpret_cast<const Block*>(matrix.data), matrix.rows)) {
        for (int run = 0; run < Block::kBlockWeights / Block::Codebook::kEntryWeights; ++run) {
          occurs[block.index(run)] = true;
        }
      }
      lacks = std::ranges::count(occurs, false) > 0;
    }
  });
  return lacks;
}

}  // namespace

void add_on_shapes(Properties& properties, const std::string& operation, int least_rank,
                   const std::function<void(Case&, const Shape&)>& check) {
  properties.push_back({operation, "random", 160, [=](Case& test) {
                          const int64_t columns = test.random.one_in(50) ? 0 : test.random.size(20'000);
                          check(test, test.random.shape(columns, kUsualElements, least_rank));
                        }});
  properties.push_back({operation, "wide_rows", 5, [=](Case& test) {
                          const auto columns = test.in_turn<int64_t>({32'768, 32'777, 65'544, 151'936, 262'147});
                          check(test, test.random.shape(columns, 200'000, least_rank));
                        }});
  properties.push_back({operation, "many_rows", 3, [=](Case& test) {
                          check(test, many_rows(test, test.random.pick({1, 2, 3})));
                        }});
  properties.push_back({operation, "huge_strides", 6, [=](Case& test) {
                          check(test, far_apart(test, test.random.pick({24, 131, 4096}), least_rank));
                        }});
}

Shape far_apart(Case& test, int64_t columns, int least_rank) {
  test.set_style(Style::kFar);
  std::vector<int64_t> sizes(std::max(test.in_turn({2, 3, 4}), least_rank), 3);
  sizes.front() = 2, sizes.back() = columns;
  return Shape(sizes);
}

Shape many_rows(const Case& test, int64_t columns) {
  Shape shape{1, 1, 1, columns};
  shape.sizes[test.in_turn({0, 1, 2})] = kPastGridLimit;
  return shape;
}

BlockArray random_blocks(Case& test, Format format, const Shape& shape) {
  RandomWeights weights(test.random.bits());
  std::vector<std::byte> bytes;
  const int64_t rows = without_columns(shape).elements();
  const bool has_float_range = format == F32::kFormat || format == BF16::kFormat;
  for (int64_t done = 0; done < rows;) {
    const int64_t run = std::min(test.random.size(rows), rows - done);
    float rms = test.random.pick({0.02F, 0.1F, 1.F});
    if (has_float_range && test.random.one_in(4)) rms = test.random.pick({1e-9F, 1e6F});
    const Matrix matrix = weights.matrix(format, run, columns_of(shape), rms);
    bytes.insert(bytes.end(), matrix.data, matrix.data + matrix.bytes());
    if (run < rows / 8 && test.random.one_in(4)) std::fill(bytes.end() - matrix.bytes(), bytes.end(), std::byte{});
    done += run;
  }
  const size_t block_bytes = format_info(format).block_bytes;
  const bool has_zero_blocks = test.random.one_in(4);
  for (size_t at = 0; has_zero_blocks && at < bytes.size(); at += block_bytes) {
    if (test.random.one_in(8)) std::fill_n(&bytes[at], block_bytes, std::byte{});
  }
  return test.blocks("weights", format, shape, bytes);
}

BlockArray every_code(Case& test, Format format) {
  RandomWeights weights(test.random.bits());
  Matrix matrix = weights.matrix(format, 48, 256, 1);
  while (lacks_an_index(matrix)) matrix = weights.matrix(format, 2 * matrix.rows, matrix.columns, 1);
  test.set_style(Style::kDense);
  return test.blocks("weights", format, {matrix.rows, matrix.columns}, {matrix.data, matrix.bytes()});
}

double bad_id(Case& test, const Array& ids, int64_t count) {
  // The low half of the last is a good id.
  const double far = ids.on_device.type == DataType::kI64 ? 0x1p32 : 0x1p30;
  return test.in_turn({static_cast<double>(count), -1.0, -far, far});
}

}  // namespace quern::test
