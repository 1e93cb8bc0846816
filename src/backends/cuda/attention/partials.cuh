// Attention over part of a context, and how such parts are merged in a fixed order.
#pragma once

#include "backends/cuda/attention/score_rules.cuh"
#include "backends/cuda/relay.cuh"

namespace quern::cuda {

// How a context is cut into parts, which are whole units and about equal.
struct Splitting {
  static constexpr int kUnit = 2 * kPageTokens;

  int count, context;

  // Into as few as make the longest as short as it can be.
  QUERN_PORTABLE static Splitting of(int context, int most, int least_positions = kUnit) {
    const int units = divide_up(context, kUnit);
    return {std::max(divide_up(units, std::max(divide_up(units, most), least_positions / kUnit)), 1), context};
  }

  // Of the split, or for `count` the end of the last.
  __device__ int start(int split) const {
    if (count == 1) return split * context;
    const unsigned units = divide_up(context, kUnit), parts = count;
    return min(static_cast<int>(split * (units / parts) + split * (units % parts) / parts) * kUnit, context);
  }
};

// In memory, a query's part is a row of floats: the weighted values, the highest score, the weight.
QUERN_PORTABLE constexpr int partial_floats(int head_size) { return head_size + 4; }

// A warp holds this many of the values, four in each lane. With a narrower head, the last lanes repeat the first.
constexpr int kPartialElements = 4 * kWarpSize;
__device__ inline int lane_element(int head_size) { return 4 * lane_index() % head_size; }

struct Partial {
  float4 values{};
  float highest = kLowestScore;
  float weight = 0;

  __device__ float4 times(float factor) const {
    return {values.x * factor, values.y * factor, values.z * factor, values.w * factor};
  }

  __device__ void add_values(float4 more, float factor) {
    values = {fmaf(more.x, factor, values.x), fmaf(more.y, factor, values.y), fmaf(more.z, factor, values.z),
              fmaf(more.w, factor, values.w)};
  }
};

// Two ways to read a relay: within the kernel that writes it, and after that kernel has ended.
struct Polled {
  template <class Attempt>
  __device__ static void receive(const Relay& relay, Attempt attempt) {
    relay.await(attempt);
  }
};
struct Settled {
  template <class Attempt>
  __device__ static void receive(const Relay& relay, Attempt attempt) {
    attempt([&](auto values) { return relay.untagged(values); });
  }
};

// One query's parts, one after the other in a relay.
template <int kHeadSize>
struct PartialRows {
  Relay relay;

  // The highest score is an exponent, so it must be exact as it is sent.
  template <int kCount>
  __device__ Partial total_of(const Partial (&parts)[kCount]) const {
    Partial total;
#pragma unroll
    for (int i = 0; i < kCount; ++i) total.highest = fmaxf(total.highest, parts[i].highest);
    total.highest = relay.untagged(total.highest);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float factor = fast_exp2(parts[i].highest - total.highest);
      total.add_values(parts[i].values, factor);
      total.weight = fmaf(parts[i].weight, factor, total.weight);
    }
    return total;
  }

  template <class Values>
  __device__ void send(int split, int element, Values values) const {
    relay.send(0, split * kFloats + element, values);
  }

  __device__ void send_state(int split, float highest, float weight) const {
    send(split, kHeadSize, float2{highest, weight});
  }

  __device__ void send_part(int split, int element, const Partial& part) const {
    if (element < kHeadSize) send(split, element, part.values);
    if (element == 0) send_state(split, part.highest, part.weight);
  }

  template <class Link, int kAtOnce>
  __device__ Partial merge(int count, int element) const {
    Partial total;
#pragma unroll 1
    for (int first = 0; first < count; first += kAtOnce) {
      const float* const parts = relay.at(0, first * kFloats);
      const int left = count - first, own = lane_index() % kAtOnce;
      float4 values[kAtOnce];
      float highest, weight;  // of the lane's own part
      Link::receive(relay, [&](auto fresh) QUERN_INLINE {
        const float* state = parts + min(own, left - 1) * kFloats + kHeadSize;
        highest = Relay::peek(state), weight = Relay::peek(state + 1);
        const float absent = relay.tagged(0);
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          values[i] = {absent, absent, absent, absent};
          Relay::peek_four_if(i < left, parts + element % kHeadSize + i * kFloats, values[i]);
        }
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) values[i] = fresh(values[i]);
        highest = fresh(highest), weight = fresh(weight);
      });
      const float bound = fmaxf(total.highest, lanes_max<kAtOnce>(highest));
      const float decay = fast_exp2(total.highest - bound), factor = own < left ? fast_exp2(highest - bound) : 0;
      total = {total.times(decay), bound, fmaf(total.weight, decay, lanes_sum<kAtOnce>(__fmul_rn(weight, factor)))};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) total.add_values(values[i], __shfl_sync(kAllLanes, factor, i));
    }
    return total;
  }

 private:
  static constexpr int kFloats = partial_floats(kHeadSize);
};

}  // namespace quern::cuda
