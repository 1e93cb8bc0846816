#pragma once

#include <cstdint>

namespace quern {

// Who wrote a byte of a prompt. Only the template's bytes can spell a control token.
enum class Origin : uint8_t { kTemplate, kMessage };

}  // namespace quern
