// The standard streams: results go to standard output, and everything else to standard error.
#pragma once

#include <exception>
#include <string_view>

namespace quern::cli {

// Whoever read standard output has left, as `head` does. That ends a command, but isn't its failure.
struct OutputClosed : std::exception {};

// Writes to standard output at once. Throws OutputClosed, or Error if the write fails otherwise.
void print(std::string_view text);
// Writes a line to standard error.
void tell(std::string_view message);
// Says why a GPU went unused, unless the reason is empty.
void tell_passed_over(std::string_view reason);

}  // namespace quern::cli
