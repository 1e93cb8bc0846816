#pragma once

#include <stdexcept>

namespace quern {

// What Quern throws for bad input, a bad file or a failing device. The message names the cause.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace quern
