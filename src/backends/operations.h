// The way from a device to its stand-alone operations.
#pragma once

#include "backends/attention_operations.h"
#include "backends/product_operations.h"
#include "backends/row_operations.h"

namespace quern {

struct Operations {
  const RowOperations& rows;
  const ProductOperations& products;
  const AttentionOperations& attention;
};

// Throws if the device has an obstacle (devices.h). It is quick after the first call for a device.
Operations operations_of(Device device);

namespace reference {
const RowOperations& row_operations();
const ProductOperations& product_operations();
const AttentionOperations& attention_operations();
}  // namespace reference

namespace cpu {
const RowOperations& row_operations();
const ProductOperations& product_operations();
const AttentionOperations& attention_operations();
}  // namespace cpu

namespace cuda {
const RowOperations& row_operations();
const ProductOperations& product_operations();
const AttentionOperations& attention_operations();
}  // namespace cuda

}  // namespace quern
