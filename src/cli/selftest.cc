#include "selftest/selftest.h"

#include "backends/devices.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "quern/error.h"

namespace quern::cli {

void selftest(const SelftestArguments& arguments) {
  const auto [device, passed_over] = choose_device(parse_device(arguments.device));
  tell_passed_over(passed_over);
  // A reader that leaves early must not turn a failure into a success.
  const auto report = [](std::string_view text) {
    try {
      print(text);
    } catch (const OutputClosed&) {
      return;
    }
  };
  if (!test::run_suite({device, arguments.wanted, arguments.unwanted, arguments.seed, arguments.cases}, report)) {
    throw Error("the self-test failed");
  }
}

}  // namespace quern::cli
