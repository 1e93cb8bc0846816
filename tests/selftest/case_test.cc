// A case must catch each way in which a call can go wrong. The faulty calls here are the reference's, tampered with.
#include "selftest/operations/case.h"

#include <gmock/gmock.h>

#include <cmath>

#include "quern/error.h"
#include "quern/operations.h"

namespace quern::test {
namespace {

using testing::HasSubstr;

class TamperedCopy : public testing::Test {
 protected:
  static constexpr int kSize = 1000;

  TamperedCopy() { test_.set_style(Style::kDense); }

  // Gives the failure, if any. tamper(x, out) follows each call on the device.
  std::string failure(const std::function<void(float*, float*)>& tamper, int copied = kSize) {
    const Array& x = test_.array("x", Role::kInput, DataType::kF32, {kSize}, [](int64_t) { return 1.0; });
    const Array& out = test_.output("out", DataType::kF32, {kSize});
    try {
      test_.run([&](const Side& on) {
        const int count = on.is_reference ? kSize : copied;
        copy(slice(on(x), 0, 0, count), slice(on(out), 0, 0, count));
        if (!on.is_reference) tamper(static_cast<float*>(on(x).data), static_cast<float*>(on(out).data));
      });
      deviation_ == 0 ? test_.expect_exact(out) : test_.expect_noise(out, [&](int64_t) { return deviation_; });
    } catch (const Failure& failure) {
      return failure.what();
    }
    return "";
  }

  Rig rig_{{DeviceKind::kReference}};
  Case test_{rig_, "tampered", 0};
  double deviation_ = 0;
};

TEST_F(TamperedCopy, PassesUntouched) {
  EXPECT_EQ(failure([](float*, float*) {}), "");
}

TEST_F(TamperedCopy, FailsByOneBit) {
  EXPECT_THAT(failure([](float*, float* out) { out[7] = std::nextafter(1.F, 2.F); }),
              HasSubstr("out[7] is 1.00000012"));
}

TEST_F(TamperedCopy, FailsByANan) {
  deviation_ = 1e9;
  EXPECT_THAT(failure([](float*, float* out) { out[7] = NAN; }), HasSubstr("out[7] is nan"));
}

TEST_F(TamperedCopy, FailsByManySmallErrors) {
  deviation_ = 0.01;
  EXPECT_THAT(failure([](float*, float* out) { std::fill_n(out, kSize, 1.025F); }), HasSubstr("2.50 deviations"));
}

TEST_F(TamperedCopy, FailsByAnUnwrittenResult) {
  EXPECT_THAT(failure([](float*, float*) {}, kSize - 1), HasSubstr("out[999]"));
}

TEST_F(TamperedCopy, FailsByWritingBeforeTheOutput) {
  EXPECT_THAT(failure([](float*, float* out) { out[-1] = 0; }), HasSubstr("outside out, at byte -4"));
}

TEST_F(TamperedCopy, FailsByWritingAfterTheOutput) {
  EXPECT_THAT(failure([](float*, float* out) { out[kSize] = 0; }), HasSubstr("outside out, at byte 4000"));
}

TEST_F(TamperedCopy, FailsByWritingTheInput) {
  EXPECT_THAT(failure([](float* x, float*) { x[0] = 0; }), HasSubstr("to the input x"));
}

TEST_F(TamperedCopy, FailsByReadingAfterTheInput) {
  EXPECT_THAT(failure([](const float* x, float* out) { out[0] += 0 * x[kSize]; }), HasSubstr("nan"));
}

TEST_F(TamperedCopy, FailsByDifferingOnASecondCall) {
  deviation_ = 1;
  float drift = 0;
  EXPECT_THAT(failure([&](float*, float* out) { out[3] += drift++; }),
              HasSubstr("1 from one call and 2 from the next"));
}

TEST_F(TamperedCopy, FailsByTakingASpoiltId) {
  EXPECT_THROW(test_.run_spoilt([](const Side&) {}), Failure);
  EXPECT_FALSE(test_.run_spoilt([](const Side&) { throw Error("refused"); }));
}

}  // namespace
}  // namespace quern::test
