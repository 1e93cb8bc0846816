// For the operations that see all of a row before they write any of it, and yet read it only once. Each thread keeps
// its shares in shared memory, in their own type if it can. A long row is spread over a cluster, and only one that is
// too long for that is read again.
#pragma once

#include <cuda_pipeline_primitives.h>

#include <functional>

#include "backends/cuda/rows/row_parts.cuh"

namespace quern::cuda {

// A tensor whose shares start at any column.
struct RowOperand {
  Operand operand;
  int64_t stride = 0;

  RowOperand(const RowParts& parts, const std::optional<ConstTensor>& tensor) {
    if (!tensor) return;
    operand = parts.operand(*tensor);
    stride = tensor->strides[3];
  }

  [[nodiscard]] __device__ bool exists() const { return operand.data != nullptr; }
  __device__ __forceinline__ void load(int64_t row, int64_t first, int count, Share& share) const {
    load_share(operand, row + first * stride, count, share);
  }
  __device__ __forceinline__ void store(int64_t row, int64_t first, int count, const Share& share) const {
    store_share(operand, row + first * stride, count, share);
  }
};

struct RowPlan {
  RowParts parts;
  DataType kept_type;
  bool is_adjusted;   // before it is kept
  bool fetches_mask;  // into the half of each slot that narrow numbers leave free
  int kept_bytes;     // of a block's shared memory, or 0 if the row is read again
};

// One row of an input.
struct RowInput {
  const RowOperand& tensor;
  int64_t offset;
};

// A thread's shares of its team's part of a row. adjust(first column, share, load_mask) may change what is loaded, and
// load_mask(share) gets the same columns of the mask, if there is one.
template <bool kIsKept, class Adjust>
class WholeRow {
 public:
  __device__ __forceinline__ WholeRow(const RowPlan& plan, const Part& part, RowInput x, RowInput mask, Adjust adjust)
      : plan_(plan), part_(part), x_(x), mask_(mask), adjust_(adjust), team_(static_cast<int>(plan.parts.parts())) {
    if constexpr (kIsKept) {
      if (plan.parts.has_runs()) {
        fetch(x, 0);
        if (plan.fetches_mask) fetch(mask, sizeof(uint2));
        __pipeline_commit();
        __pipeline_wait_prior(0);
      }
      if (plan.is_adjusted || !plan.parts.has_runs()) prepare();
    }
  }

  // Calls visit(first column, count, share) with copies.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    for_each_with_slots([&](int64_t first, int count, Share& share, std::byte* /*slots*/)
                            QUERN_INLINE { visit(first, count, share); });
  }

  // Whether the row can be replaced by floats that are made from it.
  [[nodiscard]] __device__ bool keeps_floats() const { return kIsKept && plan_.kept_type == DataType::kF32; }

  // Adds up map(value), which is 0 for `padding`, and replaces the values by those if it keeps floats.
  template <class Map>
  __device__ __forceinline__ float map_and_sum(Map map, float padding) {
    float total = 0;
    for_each_with_slots([&](int64_t /*first*/, int count, Share& share, std::byte* slots) QUERN_INLINE {
      over_share([&](int i) { share[i] = map(i < count ? share[i] : padding); });
      if (keeps_floats()) keep_floats(share, count, slots);
      total += fold_share(
          share, [](float4 v) { return (v.x + v.y) + (v.z + v.w); }, std::plus<float>());
    });
    return team_.fold(total, 0, std::plus<float>());
  }

  // Folds term(run) over all of the row, where `padding` stands for what is past its end.
  template <class Term, class Fold>
  __device__ __forceinline__ float fold(Term term, float padding, float neutral, Fold fold) {
    float total = neutral;
    for_each([&](int64_t /*first*/, int count, Share& share) QUERN_INLINE {
      over_share([&](int i) { share[i] = i < count ? share[i] : padding; });
      total = fold(total, fold_share(share, term, fold));
    });
    return team_.fold(total, neutral, fold);
  }

  template <class Term>
  __device__ __forceinline__ float sum(Term term, float padding) {
    return fold(term, padding, 0, std::plus<float>());
  }

 private:
  template <class Term, class Fold>
  __device__ __forceinline__ static float fold_share(const Share& share, Term term, Fold fold) {
    return fold(fold(term(run_of(share, 0)), term(run_of(share, 1))),
                fold(term(run_of(share, 2)), term(run_of(share, 3))));
  }

  __device__ __forceinline__ void keep_floats(const Share& share, int count, std::byte* slots) const {
    for_each_slot<float4>(slots, count, [&](int run, float4& slot) { slot = run_of(share, run); });
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_with_slots(Visit visit) const {
    for_each_place([&](int64_t first, int count, std::byte* slots) QUERN_INLINE {
      Share share;
      if constexpr (kIsKept) {
        recall(slots, plan_.kept_type, count, share);
      } else {
        x_.tensor.load(x_.offset, first, count, share);
        adjust(first, count, share, slots);
      }
      visit(first, count, share, slots);
    });
  }

  // Each run has a slot, and the slots of a block's threads are neighbours.
  [[nodiscard]] __device__ int slot_bytes() const { return plan_.kept_type == DataType::kF32 ? 16 : 8; }
  [[nodiscard]] __device__ int run_distance() const { return slot_bytes() * blockDim.x * blockDim.y; }
  [[nodiscard]] __device__ std::byte* first_slot() const {
    extern __shared__ uint4 kept[];
    return reinterpret_cast<std::byte*>(kept) + (threadIdx.y * blockDim.x + threadIdx.x) * slot_bytes();
  }

  // Calls visit(first column, count, first slot) for each share. All but the last are whole, which the compiler knows.
  template <class Visit>
  __device__ __forceinline__ void for_each_place(Visit visit) const {
    std::byte* slots = first_slot();
    const int columns = kShareLength * blockDim.x;
    auto left = static_cast<std::conditional_t<kIsKept, int, int64_t>>(part_.end - part_.begin);
    int64_t first = part_.first;
#pragma unroll 1
    for (; left >= (kIsKept ? columns : 1); left -= columns, first += columns, slots += kShareRuns * run_distance()) {
      visit(first, kIsKept || left >= columns ? kShareLength : plan_.parts.count(left), slots);
    }
    if (kIsKept && left > 0) visit(first, plan_.parts.count(left), slots);
  }

  template <class Run, class Visit>
  __device__ __forceinline__ void for_each_slot(std::byte* slots, int count, Visit visit) const {
#pragma unroll
    for (int run = 0; run < kShareRuns; ++run) {
      if (run * kRunLength < count) visit(run, *reinterpret_cast<Run*>(slots + run * run_distance()));
    }
  }

  // All of the thread's runs are in flight at once.
  __device__ __forceinline__ void fetch(RowInput input, int place_in_slot) const {
    const auto fetch_runs = [&]<class Element>(const Element* row) {
      constexpr int kBytes = kRunLength * sizeof(Element);
      const Element* from = row + input.offset + part_.first;
      std::byte* slot = first_slot() + place_in_slot;
      const int step = kRunLength * blockDim.x;
#pragma unroll 1
      for (int left = static_cast<int>(part_.end - part_.first); left > 0; left -= step, from += step) {
        __pipeline_memcpy_async(slot, from, kBytes);
        slot += run_distance();
      }
    };
    const Operand& operand = input.tensor.operand;
    if (operand.type == DataType::kF32) {
      fetch_runs(static_cast<const float*>(operand.data));
    } else {
      fetch_runs(static_cast<const uint16_t*>(operand.data));
    }
  }

  __device__ __forceinline__ void adjust(int64_t first, int count, Share& share, std::byte* slots) const {
    adjust_(first, share, [&](Share& terms) QUERN_INLINE {
      if (kIsKept && plan_.fetches_mask) {
        recall(slots + sizeof(uint2), mask_.tensor.operand.type, count, terms);
      } else {
        mask_.tensor.load(mask_.offset, first, count, terms);
      }
    });
  }

  __device__ __forceinline__ void prepare() const {
    for_each_place([&](int64_t first, int count, std::byte* slots) QUERN_INLINE {
      Share share;
      if (plan_.parts.has_runs()) {
        recall(slots, x_.tensor.operand.type, count, share);
      } else {
        x_.tensor.load(x_.offset, first, count, share);
      }
      adjust(first, count, share, slots);
      if (plan_.kept_type == DataType::kF32) {
        keep_floats(share, count, slots);
      } else {
        NarrowShare runs;
        narrow_share(share, plan_.kept_type, runs);
        for_each_slot<uint2>(slots, count, [&](int run, uint2& slot) { slot = runs[run]; });
      }
    });
  }

  __device__ __forceinline__ void recall(std::byte* slots, DataType type, int count, Share& share) const {
    if (type == DataType::kF32) {
      over_share([&](int i) { share[i] = 0; });
      for_each_slot<float4>(slots, count, [&](int run, float4 slot) { set_run(share, run, slot); });
    } else {
      NarrowShare runs = {};
      for_each_slot<uint2>(slots, count, [&](int run, uint2 slot) { runs[run] = slot; });
      widen_share(runs, type, share);
    }
  }

  const RowPlan& plan_;
  const Part& part_;
  RowInput x_, mask_;
  Adjust adjust_;
  Team<float> team_;
};

}  // namespace quern::cuda
