// For the host and the GPU.
#pragma once

namespace quern {

enum class Arithmetic { kAdd, kMultiply, kDivide, kScale, kSilu, kGelu, kGatedSilu, kGatedGelu };

}  // namespace quern
