// The reference's operations on values that are easy to check. Whole models are checked against transformers.
#include <gmock/gmock.h>

#include <cmath>
#include <numbers>

#include "backends/reference/operations.h"
#include "selftest/plans/trial.h"
#include "selftest/random_plan.h"

namespace quern::test {
namespace {

using reference::Vector;

auto is_near(const Vector& expected) { return testing::Pointwise(testing::DoubleNear(1e-12), expected); }

Vector normalized(const Norm& norm, Vector x) {
  reference::normalize(norm, x);
  return x;
}

Vector turned_a_quarter_and_a_half(RopeLayout layout) {
  Vector head = {1, 2, 3, 4, 5};
  reference::rotate({layout, {std::numbers::pi / 4, std::numbers::pi / 2}}, 2, head);
  return head;
}

TEST(Reference, Projects) {
  RandomWeights random(0);
  const Projection projection{random.float_matrix(std::vector<float>{1, 2, 3, 4, 5, 6}, 3), {10, 20}};
  EXPECT_THAT(reference::project(projection, std::vector<Vector>{{1, 0, -1}, {0, 2, 0}}),
              testing::ElementsAre(Vector{8, 18}, Vector{14, 30}));
}

TEST(Reference, Normalizes) {
  EXPECT_THAT(normalized({NormKind::kRms, 11, {1, 3}}, {1, 7}), is_near({1 / 6., 3.5}));
  EXPECT_THAT(normalized({NormKind::kLayer, 7, {1, 2}, {0, 10}}, {1, 7}), is_near({-0.75, 11.5}));
}

TEST(Reference, RotatesPairsAndLeavesTheRest) {
  EXPECT_THAT(turned_a_quarter_and_a_half(RopeLayout::kAdjacent), is_near({-2, 1, -3, -4, 5}));
  EXPECT_THAT(turned_a_quarter_and_a_half(RopeLayout::kHalfSplit), is_near({-3, -2, 1, -4, 5}));
}

TEST(Reference, Activates) {
  EXPECT_NEAR(reference::activate(Activation::kSilu, std::log(3)), 0.75 * std::log(3), 1e-12);
  EXPECT_NEAR(reference::activate(Activation::kGelu, 1), 0.8411919906, 1e-10);
  EXPECT_EQ(reference::activate(Activation::kGelu, 100), 100);
  EXPECT_EQ(reference::activate(Activation::kGelu, -100), 0);
}

TEST(Reference, AttendsWithScoresPastTheRangeOfExp) {
  const std::vector<Vector> keys = {{1000, 0}, {1000, std::log(3)}};
  const std::vector<Vector> values = {{4, 0}, {0, 8}};
  const std::vector<reference::KeyValue> visible = {{keys[0], values[0]}, {keys[1], values[1]}};
  EXPECT_THAT(reference::attend(Vector{2, 2}, visible, 0.5), is_near({1, 6}));
}

TEST(Reference, GivesTheSameLogitsInPiecesOnShuffledPages) {
  RandomWeights random(8);
  Trial trial(random_plan({.width = 64, .layers = 2, .hidden = 64, .positions = 140}, random),
              {DeviceKind::kReference});
  trial.set_noise(1e-12);
  trial.run({1, 62, 1, 1, 75});
}

}  // namespace
}  // namespace quern::test
