#pragma once

#include "backends/metal/kernels/views.metal"
#include "backends/rank.h"

namespace quern {
namespace msl {

inline void store_ranked(constant TopKArguments& call, Place place, long slot, RankKey key) {
  store_index(call.indexes, place, slot, index_of(key));
  if (call.values.data == nullptr) return;
  store_one(row_at(call.values, place, call.k), slot, load_one(row_at(call.x, place, call.shape[3]), index_of(key)));
}

// For a small k. A group goes over its row k times, each time for the highest key below the last.
inline void pick_highest(constant TopKArguments& call, Thread self) {
  const Place place = place_of(self.group, call.shape);
  const Row x = row_at(call.x, place, call.shape[3]);
  RankKey last = ~RankKey(0);
  for (long slot = 0; slot < call.k; ++slot) {
    RankKey best = 0;
    for (long column = 4 * self.index(); column < x.size; column += 4 * self.threads) {
      const float4 numbers = load(x, column);
      QUERN_UNROLL
      for (int i = 0; i < 4; ++i) {
        const RankKey key = key_of(rank_of(numbers[i]), uint(column + i));
        if (column + i < x.size && key > best && (slot == 0 || key < last)) best = key;
      }
    }
    // Simdgroups don't reduce 64 bits.
    const uint rank = reduce<Highest>(self, uint(best >> 32));
    last = RankKey(rank) << 32 | reduce<Highest>(self, uint(best >> 32) == rank ? uint(best) : 0U);
    if (self.index() == 0) store_ranked(call, place, slot, last);
  }
}

// One pass of a merge sort, which keeps the first k of each run. A thread finds where its key goes by a search of the
// neighbouring run. The first pass reads x, and the last writes the results.
inline void merge_runs(constant TopKArguments& call, Thread self) {
  const long columns = call.shape[3], kept = min(call.run, call.k);
  long row = self.item();
  const long slot = take(row, kept);
  const long run = take(row, divide_up(columns, call.run));
  const long start = run * call.run, other_start = (run ^ 1) * call.run;
  if (row >= call.shape[0] * call.shape[1] * call.shape[2] || start + slot >= columns) return;

  const Place place = place_of(row, call.shape);
  long ahead = 0, end = min(kept, columns - other_start);  // among the other run's keys
  RankKey key = 0;
  if (call.run == 1) {
    const Row x = row_at(call.x, place, columns);
    key = key_of(rank_of(load_one(x, start)), uint(start));
    if (end > 0 && key_of(rank_of(load_one(x, other_start)), uint(other_start)) > key) ahead = 1;
  } else {
    device RankKey* keys = reinterpret_cast<device RankKey*>(call.from) + row * columns;
    key = keys[start + slot];
    while (ahead < end) {
      const long middle = (ahead + end) >> 1;
      if (keys[other_start + middle] > key) {
        ahead = middle + 1;
      } else {
        end = middle;
      }
    }
  }

  if (slot + ahead >= call.k) return;
  if (2 * call.run >= columns) {
    store_ranked(call, place, slot + ahead, key);
  } else {
    reinterpret_cast<device RankKey*>(call.to)[row * columns + min(start, other_start) + slot + ahead] = key;
  }
}

}  // namespace msl
}  // namespace quern

QUERN_KERNEL(pick_highest, TopKArguments)
QUERN_KERNEL(merge_runs, TopKArguments)
