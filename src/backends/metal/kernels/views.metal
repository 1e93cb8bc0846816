// Loads and stores of four elements, of any type and with any stride.
#pragma once

#include "backends/metal/kernels/threads.metal"

namespace quern {
namespace msl {

// The indexes of a row.
struct Place {
  long a, b, c;
};

// Of the row with this number in a dense tensor.
inline Place place_of(long number, constant int64_t* shape) {
  const long c = take(number, shape[2]);
  const long b = take(number, shape[1]);
  return {number, b, c};
}

inline long offset_of(constant int64_t* strides, Place place) {
  return place.a * strides[0] + place.b * strides[1] + place.c * strides[2];
}

struct Row {
  device uint8_t* data;
  long stride, size;
  DataType type;
};

inline Row row_from(constant View& view, long offset, long size) {
  return {view.data + offset * size_of(view.type), view.strides[3], size, view.type};
}

inline Row row_at(constant View& view, Place place, long size) {
  return row_from(view, offset_of(view.strides, place), size);
}

// Of a tensor that has only one.
inline Row only_row(constant View& view, long size) { return row_from(view, 0, size); }

inline Row first_of(Row row, long size) { return {row.data, row.stride, size, row.type}; }

// Packed vectors need no more alignment than their elements. Elements past the row's end are 0.
inline uint4 load_bits(Row row, long column) {
  const bool is_short = size_of(row.type) == 2;
  if (row.stride == 1 && column + 4 <= row.size) {
    if (is_short) return uint4(ushort4(*reinterpret_cast<device packed_ushort4*>(row.data + 2 * column)));
    return uint4(*reinterpret_cast<device packed_uint4*>(row.data + 4 * column));
  }
  uint4 bits = uint4(0U);
  for (int i = 0; i < 4 && column + i < row.size; ++i) {
    const long at = (column + i) * row.stride;
    bits[i] = is_short ? reinterpret_cast<device ushort*>(row.data)[at] : reinterpret_cast<device uint*>(row.data)[at];
  }
  return bits;
}

inline void store_bits(Row row, long column, uint4 bits) {
  const bool is_short = size_of(row.type) == 2;
  if (row.stride == 1 && column + 4 <= row.size) {
    if (is_short) {
      *reinterpret_cast<device packed_ushort4*>(row.data + 2 * column) = ushort4(bits);
    } else {
      *reinterpret_cast<device packed_uint4*>(row.data + 4 * column) = bits;
    }
    return;
  }
  for (int i = 0; i < 4 && column + i < row.size; ++i) {
    const long at = (column + i) * row.stride;
    if (is_short) {
      reinterpret_cast<device ushort*>(row.data)[at] = ushort(bits[i]);
    } else {
      reinterpret_cast<device uint*>(row.data)[at] = bits[i];
    }
  }
}

inline float4 numbers_of(DataType type, uint4 bits) {
  if (type == DataType::kF16) return float4(as_type<half4>(ushort4(bits)));
  return as_type<float4>(bits << (type == DataType::kBF16 ? 16U : 0U));
}

// Rounds to the nearest, and ties to even.
inline uint4 bits_of(DataType type, float4 numbers) {
  if (type == DataType::kF16) return uint4(as_type<ushort4>(half4(numbers)));
  const uint4 bits = as_type<uint4>(numbers);
  if (type != DataType::kBF16) return bits;
  return select((bits + 0x7fffU + (bits >> 16U & 1U)) >> 16U, uint4(0x7fc0U), isnan(numbers));
}

inline float4 load(Row row, long column) { return numbers_of(row.type, load_bits(row, column)); }
inline void store(Row row, long column, float4 numbers) { store_bits(row, column, bits_of(row.type, numbers)); }

inline float load_one(Row row, long column) { return load(first_of(row, column + 1), column).x; }
inline void store_one(Row row, long column, float number) { store(first_of(row, column + 1), column, float4(number)); }

// Replaces the numbers that lie past a row's end.
inline float4 within(long size, long column, float4 numbers, float other) {
  return select(float4(other), numbers, int4(0, 1, 2, 3) < int4(int(min(size - column, long(4)))));
}

inline float sum_of(float4 numbers) { return (numbers.x + numbers.y) + (numbers.z + numbers.w); }
inline float highest_of(float4 numbers) { return max(max(numbers.x, numbers.y), max(numbers.z, numbers.w)); }

// Of I32 or I64.
inline long load_index(constant View& view, Place place, long column) {
  const long at = offset_of(view.strides, place) + column * view.strides[3];
  if (view.type == DataType::kI32) return reinterpret_cast<device int*>(view.data)[at];
  return reinterpret_cast<device long*>(view.data)[at];
}

inline void store_index(constant View& view, Place place, long column, long index) {
  const long at = offset_of(view.strides, place) + column * view.strides[3];
  if (view.type == DataType::kI32) {
    reinterpret_cast<device int*>(view.data)[at] = int(index);
  } else {
    reinterpret_cast<device long*>(view.data)[at] = index;
  }
}

}  // namespace msl
}  // namespace quern
