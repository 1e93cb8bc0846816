// The tests of the stand-alone operations.
#pragma once

#include "selftest/operations/case.h"

namespace quern::test {

struct Property {
  std::string operation, name;
  int cases;
  std::function<void(Case&)> check;
};
using Properties = std::vector<Property>;

// One more than fits a dimension of a GPU's grid, and then some.
constexpr int64_t kPastGridLimit = 66'001;

void add_attention_properties(Properties& properties);
void add_block_properties(Properties& properties);
void add_element_properties(Properties& properties);
void add_huge_properties(Properties& properties);
void add_product_properties(Properties& properties);
void add_row_properties(Properties& properties);

// Checks an operation on random shapes, very wide rows, more rows than a grid's dimension has, and huge strides.
void add_on_shapes(Properties& properties, const std::string& operation, int least_rank,
                   const std::function<void(Case&, const Shape&)>& check);
// Rows of `columns`, with kPastGridLimit in each of the other dimensions in turn.
Shape many_rows(const Case& test, int64_t columns);

// Sets the far style, and gives rows of `columns` whose first dimension is 2.
Shape far_apart(Case& test, int64_t columns, int least_rank = 1);

inline Format any_format(Case& test) { return all_formats()[test.random.bits() % all_formats().size()].format; }
// Random weights whose rows differ in size. Some rows and blocks are all zero bytes, as in pruned models.
BlockArray random_blocks(Case& test, Format format, const Shape& shape);
// Rows of 256 in which every code occurs, and every index of a codebook.
BlockArray every_code(Case& test, Format format);
// An id that is just, or far, outside `count`.
double bad_id(Case& test, const Array& ids, int64_t count);

}  // namespace quern::test
