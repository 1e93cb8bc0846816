// `quern selftest` without the rest of the program, and with few enough cases for an emulator.
#include <iostream>

#include "selftest/selftest.h"

int main(int count, char** arguments) {
  const quern::test::Settings settings{.wanted = {arguments + 1, arguments + count}, .unwanted = {"huge"}, .cases = 2};
  return quern::test::run_suite(settings, [](std::string_view text) { std::cout << text << std::flush; }) ? 0 : 1;
}
