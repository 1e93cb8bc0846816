#pragma once

#include <functional>
#include <span>

namespace quern {

// Takes the logits of the next positions, one row of the vocabulary's size for each. They last until it returns.
using LogitsReceiver = std::function<void(std::span<const float> rows)>;

}  // namespace quern
