#include "selftest/plans/tolerance.h"

#include <cmath>

namespace quern::test {
namespace {

constexpr double square(double x) { return x * x; }

double product_variance(const Projection& projection, Device device) {
  const bool quantized = format_info(projection.weights.format).block_weights > 1;
  if (quantized && device.kind == DeviceKind::kCpu) return square(kByteNoise);
  // The input and the weight are rounded to F16, and before that a quantized weight's scale and offset.
  return (quantized ? 4 : 2) * square(kHalfNoise);
}

// An error in a score is a relative error in a probability, and grows with the scores' deviation.
double score_variance(const AttentionStep& step) { return square(step.score_scale) * step.head_size; }

double variance(const AttentionStep& step, Device device) {
  const double rounded_pair = 2 * square(kHalfNoise);  // query and key, or probability and value
  return score_variance(step) *
             (product_variance(step.query, device) + product_variance(step.key, device) + rounded_pair) +
         product_variance(step.value, device) + product_variance(step.output, device) + rounded_pair;
}

double variance(const FeedForwardStep& step, Device device) {
  // An activation's output has a long tail, which doubles the peak of a block.
  return (step.gate ? product_variance(*step.gate, device) : 0) + product_variance(step.up, device) +
         square(2) * product_variance(step.down, device);
}

double variance(const ExpertStep& step, Device device) {
  // Scores have a deviation near 1, and an error in one is a relative error in an expert's weight.
  return product_variance(step.router, device) +
         variance(FeedForwardStep{.gate = Projection{step.gate}, .up = {step.up}, .down = {step.down}}, device);
}

}  // namespace

double rounding_noise(const Plan& plan, Device device, CacheType cache_type) {
  double sum = product_variance(plan.output, device) + square(kHalfNoise);  // the second term is the embedding's
  for (const Step& step : plan.steps) sum += std::visit([&](const auto& kind) { return variance(kind, device); }, step);
  for (const Step& step : plan.steps) {
    const auto* attention = std::get_if<AttentionStep>(&step);
    if (attention != nullptr && cache_type == CacheType::kQ8_0)
      sum += (score_variance(*attention) + 1) * square(kByteNoise);
  }
  return std::sqrt(sum);
}

}  // namespace quern::test
