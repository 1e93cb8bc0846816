#pragma once

#include "backends/metal/kernels/views.metal"

namespace quern {
namespace msl {

// Of four pairs, less whole turns. Metal has no doubles, so a frequency is the sum of two floats.
inline float4 turns_of(constant RopeArguments& call, float position, long pair) {
  float4 high = load(row_at(call.turns, {0, 0, 0}, call.pairs), pair);
  float4 low = load(row_at(call.turns, {0, 0, 1}, call.pairs), pair);
  if (call.factors.data != nullptr) {
    const float4 factors = within(call.pairs, pair, load(only_row(call.factors, call.pairs), pair), 1.0F);
    const float4 quotients = high / factors;
    low = (fma(-quotients, factors, high) + low) / factors;
    high = quotients;
  }
  return fma(float4(position), high, -rint(position * high)) + position * low;
}

// A thread takes one piece of a few heads.
inline void rope(constant RopeArguments& call, Thread self) {
  long batch = self.item();
  const long piece = take(batch, call.pieces);
  const long first_head = take(batch, divide_up(call.shape[2], kRopeHeads)) * kRopeHeads;
  const long token = take(batch, call.shape[1]);
  if (batch >= call.shape[0]) return;
  const long end_head = min(first_head + kRopeHeads, call.shape[2]);
  const long pairs = call.pairs, pair = 4 * piece;

  if (pair >= pairs) {
    const long column = 2 * pairs + 4 * (piece - divide_up(pairs, 4));
    for (long head = first_head; head < end_head; ++head) {
      const Place place = {batch, token, head};
      store(row_at(call.out, place, call.shape[3]), column, load(row_at(call.x, place, call.shape[3]), column));
    }
    return;
  }

  const float4 half_turns = 2.0F * turns_of(call, float(load_index(call.positions, {0, 0, batch}, token)), pair);
  const float4 cosine = call.magnitude * cospi(half_turns), sine = call.magnitude * sinpi(half_turns);
  for (long head = first_head; head < end_head; ++head) {
    const Place place = {batch, token, head};
    const Row x = row_at(call.x, place, 2 * pairs), out = row_at(call.out, place, 2 * pairs);
    if (call.is_adjacent) {
      const float4 front = load(x, 2 * pair), back = load(x, 2 * pair + 4);
      const float4 a = float4(front.x, front.z, back.x, back.z), b = float4(front.y, front.w, back.y, back.w);
      const float4 new_a = a * cosine - b * sine, new_b = a * sine + b * cosine;
      store(out, 2 * pair, float4(new_a.x, new_b.x, new_a.y, new_b.y));
      store(out, 2 * pair + 4, float4(new_a.z, new_b.z, new_a.w, new_b.w));
    } else {
      const float4 a = load(first_of(x, pairs), pair), b = load(x, pairs + pair);
      store(first_of(out, pairs), pair, a * cosine - b * sine);
      store(out, pairs + pair, a * sine + b * cosine);
    }
  }
}

}  // namespace msl
}  // namespace quern

QUERN_KERNEL(rope, RopeArguments)
