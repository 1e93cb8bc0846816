// GoogleTest runs the tests and cuts them into shards. The report is ours.
#include "selftest/selftest.h"

#include <fmt/format.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>

#include "backends/devices.h"
#include "quern/error.h"
#include "selftest/operations/properties.h"

namespace quern::test {
namespace {

using Print = std::function<void(std::string_view)>;

Settings current;

// Of the group of tests in progress.
struct Tally {
  int cases = 0;
  double share_of_tolerance = 0;
} tally;

std::string command_for(std::string_view test, uint64_t seed) {
  return fmt::format("quern selftest --device {} --filter {} --seed {}", to_string(current.device), test, seed);
}

// Names what was running if a kernel crashes the process.
class LastWords {
 public:
  LastWords() {
    struct sigaction action {};
    action.sa_handler = speak;
    for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &action, &earlier_[i]);
  }
  ~LastWords() { restore(); }
  LastWords(const LastWords&) = delete;
  LastWords& operator=(const LastWords&) = delete;

  static void set(std::string_view command) { text_ = fmt::format("CRASHED\n    repeat: {}\n", command); }

 private:
  static constexpr std::array kSignals = {SIGSEGV, SIGBUS, SIGILL, SIGFPE};

  static void restore() {
    for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &earlier_[i], nullptr);
  }

  // The instruction then faults again, for the earlier handler.
  static void speak(int /*signal*/) {
    restore();
    std::ignore = write(STDERR_FILENO, text_.data(), text_.size());
  }

  static inline std::string text_;
  static inline std::array<struct sigaction, kSignals.size()> earlier_;
};

class PropertyTest : public testing::Test {
 public:
  PropertyTest(const Property& property, Rig& rig) : property_(property), rig_(rig) {}

  void TestBody() override {
    const std::string name = property_.operation + "." + property_.name;
    const int count = property_.cases == 1 ? 1 : current.cases.value_or(property_.cases);
    for (int i = 0; i < count; ++i) {
      Case test(rig_, name, current.seed + i);
      const std::string command = command_for(name, test.number()) + " --cases 1";
      LastWords::set(command);
      try {
        property_.check(test);
      } catch (const Skipped& skipped) {
        GTEST_SKIP() << skipped.what();
      } catch (const std::exception& error) {
        FAIL() << error.what() << '\n' << test.description() << "repeat: " << command;
      }
      ++tally.cases;
      tally.share_of_tolerance = std::max(tally.share_of_tolerance, test.share_of_tolerance());
    }
  }

 private:
  const Property& property_;
  Rig& rig_;
};

std::string name_of(const testing::TestInfo& test) { return fmt::format("{}.{}", test.test_suite_name(), test.name()); }

std::string indented(std::string_view text) {
  std::string lines = "    ";
  for (const char letter : text) lines += letter == '\n' ? "\n    " : std::string(1, letter);
  return lines + '\n';
}

class Report : public testing::EmptyTestEventListener {
 public:
  Report(const Print& print, Workbench& workbench) : print_(print), workbench_(workbench) {}

  void OnTestIterationStart(const testing::UnitTest& all, int /*iteration*/) override {
    if (all.test_to_run_count() > 0) {
      print_(fmt::format("{}, seed {}\n", describe(current.device), current.seed));
      print_(fmt::format(kRow, "", "passed", "failed", "skipped", "cases", "of tolerance", "seconds"));
    }
  }

  void OnTestStart(const testing::TestInfo& test) override { LastWords::set(command_for(name_of(test), current.seed)); }

  void OnTestEnd(const testing::TestInfo& test) override {
    const testing::TestResult& result = *test.result();
    if (result.Passed() || is_device_lost_) return;
    const std::string name = name_of(test);
    const testing::TestPartResult& first = result.GetTestPartResult(0);
    if (result.Skipped()) return print_(fmt::format("skipped {}: {}\n", name, first.message()));
    std::string text = first.message();
    if (text.starts_with(kPlainFailure)) text.erase(0, kPlainFailure.size());
    if (!text.ends_with("--cases 1")) text += "\nrepeat: " + command_for(name, current.seed);
    if (++failures_ > kFailuresInFull) text.resize(text.find('\n'));
    print_(fmt::format("FAILED {}\n{}", name, indented(text)));
    try {
      workbench_.wait();
    } catch (const Error&) {  // after a bad access, a GPU fails all that the process asks of it
      print_("the device no longer works, so the other tests are skipped\n");
      is_device_lost_ = true;
      GTEST_FLAG_SET(fail_fast, true);
    }
  }

  void OnTestSuiteEnd(const testing::TestSuite& group) override {
    if (is_device_lost_) return;
    const bool is_measured = tally.share_of_tolerance > 0;
    print_(fmt::format(kRow, group.name(), group.successful_test_count(), group.failed_test_count(),
                       group.skipped_test_count(), tally.cases > 0 ? std::to_string(tally.cases) : "",
                       is_measured ? fmt::format("{:.0f}%", 100 * tally.share_of_tolerance) : "",
                       fmt::format("{:.1f}", static_cast<double>(group.elapsed_time()) / 1e3)));
    tally = {};
  }

  void OnTestIterationEnd(const testing::UnitTest& all, int /*iteration*/) override {
    if (all.test_to_run_count() == 0) return;
    print_(fmt::format("{} passed, {} failed and {} skipped in {:.1f} s\n", all.successful_test_count(),
                       all.failed_test_count(), all.skipped_test_count(),
                       static_cast<double>(all.elapsed_time()) / 1e3));
  }

 private:
  static constexpr int kFailuresInFull = 8;
  static constexpr std::string_view kPlainFailure = "Failed\n";
  static constexpr std::string_view kRow = "{:<16}{:>7}{:>8}{:>9}{:>7}{:>14}{:>9}\n";

  const Print& print_;
  Workbench& workbench_;
  int failures_ = 0;
  bool is_device_lost_ = false;
};

std::string patterns_for(const std::vector<std::string>& parts) {
  std::string patterns;
  for (std::string part : parts) {
    // No name has these, which GoogleTest would take for operators, or a space.
    std::ranges::replace_if(
        part, [](char letter) { return std::strchr("*?:-", letter) != nullptr; }, ' ');
    patterns += fmt::format("*{}*:", part);
  }
  return patterns;
}

}  // namespace

const Settings& settings() { return current; }

bool run_suite(const Settings& settings, const Print& print) {
  current = settings;
  Rig rig(settings.device);
  std::vector<Property> properties;
  for (const auto add : {add_block_properties, add_product_properties, add_attention_properties, add_row_properties,
                         add_element_properties, add_huge_properties}) {
    add(properties);
  }
  for (const Property& property : properties) {
    testing::RegisterTest(property.operation.c_str(), property.name.c_str(), nullptr, nullptr, __FILE__, __LINE__,
                          [&] { return new PropertyTest(property, rig); });
  }

  testing::InitGoogleTest();
  GTEST_FLAG_SET(
      filter, (settings.wanted.empty() ? "*" : patterns_for(settings.wanted)) + "-" + patterns_for(settings.unwanted));
  testing::UnitTest& all = *testing::UnitTest::GetInstance();
  delete all.listeners().Release(all.listeners().default_result_printer());
  all.listeners().Append(new Report(print, rig.workbench()));
  const LastWords last_words;
  const bool passed = all.Run() == 0;
  if (all.reportable_test_count() == 0 && std::getenv("GTEST_TOTAL_SHARDS") == nullptr) {
    throw Error(fmt::format("no test has '{}' in its name{}", fmt::join(settings.wanted, "' or '"),
                            settings.unwanted.empty() ? "" : " and isn't skipped"));
  }
  return passed;
}

}  // namespace quern::test
