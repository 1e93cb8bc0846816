#pragma once

#include <span>

#include "backends/draw.h"

namespace quern {

// Carries out a draw on logits in host memory, which it may overwrite.
Token draw_on_host(std::span<float> logits, const Draw& draw);

}  // namespace quern
