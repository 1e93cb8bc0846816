#pragma once

#include "backends/plan.h"

namespace quern {

// All of a plan's, with tied ones once.
inline std::vector<Matrix> matrices_of(const Plan& plan) {
  struct Collector {
    std::vector<Matrix> all;

    void operator()(const AttentionStep& step) {
      all.insert(all.end(), {step.query.weights, step.key.weights, step.value.weights, step.output.weights});
    }
    void operator()(const FeedForwardStep& step) {
      if (step.gate) all.push_back(step.gate->weights);
      all.insert(all.end(), {step.up.weights, step.down.weights});
    }
    void operator()(const ExpertStep& step) {
      all.insert(all.end(), {step.router.weights, step.gate, step.up, step.down});
    }
  } collector{{plan.token_embedding}};
  if (plan.position_embedding) collector.all.push_back(*plan.position_embedding);
  if (plan.output.weights.data != plan.token_embedding.data) collector.all.push_back(plan.output.weights);
  for (const Step& step : plan.steps) std::visit(collector, step);
  return collector.all;
}

}  // namespace quern
