#pragma once

#include <memory>

#include "backends/cpu/targets.h"
#include "backends/product_operations.h"

namespace quern::cpu {

// ProductOperations::pack, for any supported instruction set.
std::shared_ptr<const PackedWeights> pack_weights(const Blocks& blocks, Stream stream, Target target);

}  // namespace quern::cpu
