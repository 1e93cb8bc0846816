// Norms and scores. A group takes a row, and each thread reads only the elements that it writes.
#pragma once

#include "backends/alibi.h"
#include "backends/metal/kernels/activations.metal"
#include "backends/metal/kernels/views.metal"

namespace quern {
namespace msl {

inline void norm(constant NormArguments& call, Thread self) {
  const Place place = place_of(self.group, call.shape);
  const long size = call.shape[3], first = 4 * self.index(), stride = 4 * self.threads;
  const Row x = row_at(call.x, place, size);

  float mean = 0;
  if (call.is_centred) {
    float4 sums = float4(0.0F);
    for (long column = first; column < size; column += stride) sums += load(x, column);
    mean = reduce<Sum>(self, sum_of(sums)) / float(size);
  }
  float4 squares = float4(0.0F);
  for (long column = first; column < size; column += stride) {
    const float4 centred = within(size, column, load(x, column) - mean, 0.0F);
    squares = fma(centred, centred, squares);
  }
  const float factor = rsqrt(reduce<Sum>(self, sum_of(squares)) / float(size) + call.epsilon);

  const Row out = row_at(call.out, place, size);
  for (long column = first; column < size; column += stride) {
    float4 result = (load(x, column) - mean) * factor;
    if (call.gain.data != nullptr) result *= load(only_row(call.gain, size), column);
    if (call.bias.data != nullptr) result += load(only_row(call.bias, size), column);
    store(out, column, result);
  }
}

struct ScoreRow {
  Row scores, mask;
  long position, visible;
  float scale, slope;

  float4 at(long column) const {
    float4 terms = mask.data != nullptr ? load(mask, column) : float4(0.0F);
    if (slope != 0) terms -= slope * fabs(float(position - column) - float4(0.0F, 1.0F, 2.0F, 3.0F));
    return within(visible, min(column, visible), fma(load(scores, column), float4(scale), terms), -INFINITY);
  }
};

inline void scores(constant ScoresArguments& call, Thread self) {
  const Place place = place_of(self.group, call.shape);
  const long size = call.shape[3], first = 4 * self.index(), stride = 4 * self.threads;
  const long position = call.past + place.c;
  const ScoreRow row = {row_at(call.scores, place, size),
                        row_at(call.mask, place, size),
                        position,
                        call.is_causal ? min(size, position + 1) : size,
                        call.scale,
                        alibi_slope(call.alibi_max_bias, place.b, call.shape[1])};
  const Row out = row_at(call.out, place, size);
  if (!call.takes_softmax) {
    for (long column = first; column < size; column += stride) store(out, column, row.at(column));
    return;
  }

  float highest = -INFINITY;
  for (long column = first; column < size; column += stride) highest = max(highest, highest_of(row.at(column)));
  highest = reduce<Highest>(self, highest);
  float4 totals = float4(0.0F);
  for (long column = first; column < size; column += stride) totals += odds(row.at(column), highest);
  const float total = reduce<Sum>(self, sum_of(totals));
  const float factor = total == 0 ? 0.0F : 1 / total;
  for (long column = first; column < size; column += stride) store(out, column, odds(row.at(column), highest) * factor);
}

}  // namespace msl
}  // namespace quern

QUERN_KERNEL(norm, NormArguments)
QUERN_KERNEL(scores, ScoresArguments)
