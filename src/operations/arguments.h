// Checks the arguments of one call, and brings its views to the four dimensions that backends take.
#pragma once

#include <fmt/core.h>

#include <array>
#include <limits>
#include <optional>
#include <string>

#include "operations/footprint.h"
#include "quern/tensor.h"

namespace quern {

// The limit on positions, and on the sides of a matrix of weights.
constexpr int64_t kMaxCount = std::numeric_limits<int32_t>::max();

enum class Holds { kNumbers, kIndexes, kEither };

constexpr bool is_integer(DataType type) {
  return type == DataType::kI16 || type == DataType::kI32 || type == DataType::kI64;
}
const char* name_of(DataType type);
std::string to_string(const Shape& shape);

constexpr bool is_multiple(int64_t size, int64_t of) { return size == 0 || (of != 0 && size % of == 0); }

// With leading ones, to four dimensions.
Shape lifted(const Shape& shape);
// The caller has checked that the rank allows these.
Shape without_last(Shape shape);
Shape with_last(Shape shape, int64_t size);

// An element of a lifted tensor of indexes on the host.
int64_t index_at(const ConstTensor& indexes, int64_t a, int64_t b, int64_t row, int64_t column);

// Outputs are declared first, so that each input can be checked against them. Nothing is allocated or formatted unless
// an argument is refused.
class Arguments {
 public:
  Arguments(const char* operation, Device device) : operation_(operation), device_(device) {}

  template <class... Values>
  [[noreturn]] void refuse(fmt::format_string<const Values&...> problem, const Values&... values) const {
    throw_error(problem, fmt::make_format_args(values...));
  }

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] bool is_on_host() const { return !is_gpu(device_); }

  Tensor output(const char* name, const Tensor& tensor, Holds holds = Holds::kNumbers);
  // It shares no memory with an output, unless it is the very view `twin`, which is lifted.
  ConstTensor input(const char* name, const ConstTensor& tensor, Holds holds = Holds::kNumbers,
                    const Tensor* twin = nullptr) const;
  Blocks input(const char* name, const Blocks& blocks) const;
  // An input with exactly this shape.
  ConstTensor shaped(const char* name, const ConstTensor& tensor, const Shape& shape,
                     Holds holds = Holds::kNumbers) const;
  // An input that is stretched to this shape by strides of 0.
  ConstTensor broadcast(const char* name, const ConstTensor& tensor, const Shape& shape, Holds holds = Holds::kNumbers,
                        const Tensor* twin = nullptr) const;

  void require_rank(const char* name, const Shape& shape, int least, int most = kMaxRank) const;
  void require_shape(const char* name, const Shape& shape, const Shape& wanted) const;
  void require_within(const char* name, int64_t value, int64_t least, int64_t most) const;
  // All three refuse NaN and infinities.
  void require_finite(const char* name, float value) const;
  void require_not_negative(const char* name, float value) const;
  void require_positive(const char* name, float value) const;
  // Lifted ids that pick among `count` things. They are read only on the host.
  void require_ids(const ConstTensor& ids, int64_t count, const char* things) const;

 private:
  struct Output {
    const char* name;
    Footprint footprint;
  };

  [[noreturn]] void throw_error(fmt::string_view problem, fmt::format_args values) const;
  void require_valid(const char* name, const Shape& shape, Device device) const;
  void require_type(const char* name, DataType type, Holds holds) const;
  void require_address(const char* name, const void* data, const Shape& shape, int alignment) const;
  void require_apart(const char* name, const Footprint& footprint) const;
  [[nodiscard]] ConstTensor checked(const char* name, const ConstTensor& tensor, Holds holds) const;
  [[nodiscard]] Footprint within_limit(const char* name, const std::optional<Footprint>& footprint) const;
  [[nodiscard]] Footprint footprint_of(const char* name, const ConstTensor& tensor) const;

  const char* operation_;
  Device device_;
  std::array<Output, 2> outputs_{};
  int output_count_ = 0;
};

}  // namespace quern
