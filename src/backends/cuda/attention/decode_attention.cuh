// An attention stage of the decode kernel. A block takes a few query heads that share a KV head, over one split of one
// sequence's context. How a context is split depends on its own length alone.
#pragma once

#include "backends/cuda/attention/heads.cuh"
#include "backends/cuda/decode_block.cuh"

namespace quern::cuda {

constexpr int kBundleHeads = 8;     // the narrow side of an mma
constexpr int kStepPositions = 16;  // what a warp takes at a time
constexpr int kRoundPositions = kStepPositions * kTeamWarps;
// A team sums this much of the values' width, so both work on a head of 128.
constexpr int kTeamValues = 64;
// Up to here, one more round is quicker than merging splits.
constexpr int kLongestUnsplitContext = 3 * kRoundPositions;

__host__ __device__ inline bool is_split(const TokenSlot& slot) { return slot.position >= kLongestUnsplitContext; }

inline void share_out_attention(DecodeStage& stage, int blocks) {
  stage.group = stage.attention.heads / stage.attention.kv_heads;
  stage.bundles = stage.attention.kv_heads * divide_up(stage.group, kBundleHeads);
  stage.most_splits = std::max(1, blocks / stage.bundles);
}

// Unnormalized attention over some positions is a row of floats: the weighted values, the highest score, the weight.
QUERN_PORTABLE constexpr int partial_floats(int head_size) { return head_size + 4; }

template <int kHeadSize>
struct AttentionScratch {
  alignas(16) half queries[kBundleHeads][kHeadSize + 32];  // padded against bank conflicts
  alignas(16) half key[kHeadSize];
  alignas(16) half value[kHeadSize];
  // Only the heads in use are allocated, since the ring gets the rest.
  alignas(16) float partials[kBundleHeads][kTeamWarps][partial_floats(kHeadSize)];
};

inline int attention_scratch_bytes(const DecodeStage& stage) {
  const int partials = std::min(stage.group, kBundleHeads) * kTeamWarps;
  return offsetof(AttentionScratch<kMaxHeadSize>, partials) +
         partials * partial_floats(stage.attention.padded_head_size) * sizeof(float);
}

// One token's room in DecodeArguments::splits.
inline int split_floats(const DecodeStage& stage) {
  return stage.most_splits * stage.attention.heads * partial_floats(stage.attention.padded_head_size);
}

// Four of a head's outputs, in each lane of a warp.
struct Partial {
  float4 values{};
  float highest = -INFINITY;
  float weight = 0;

  // Some part has a position. `bound` is the highest score of this and the parts, or nearly.
  template <int kCount>
  __device__ void absorb(const Partial (&parts)[kCount], float bound) {
    const Partial before = *this;
    *this = {{}, bound, 0};
    add(before);
#pragma unroll
    for (const Partial& part : parts) add(part);
  }

  template <int kCount>
  __device__ float highest_with(const Partial (&parts)[kCount]) const {
    float bound = highest;
#pragma unroll
    for (const Partial& part : parts) bound = fmaxf(bound, part.highest);
    return bound;
  }

  __device__ float4 result() const {
    const float factor = __fdividef(1, weight);
    return {values.x * factor, values.y * factor, values.z * factor, values.w * factor};
  }

 private:
  __device__ void add(const Partial& part) {
    const float factor = fast_exp2(part.highest - highest);
    values = {fmaf(part.values.x, factor, values.x), fmaf(part.values.y, factor, values.y),
              fmaf(part.values.z, factor, values.z), fmaf(part.values.w, factor, values.w)};
    weight = fmaf(part.weight, factor, weight);
  }
};

// The keys and values of 16 positions, as mma operands. Score column 2t + e of each half is position t + 4e, so that
// a quad's loads of values are neighbours.
template <int kHeadSize>
struct CacheStep {
  uint4 keys[2][kHeadSize / 32];
  uint4 values[4];  // the team's part

  // Loads positions `first` to 15 from row(kind, position).
  template <class Row>
  __device__ void load(int team, int first, Row row, int run_stride) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int position = 8 * i + quad_index() / 2 + quad_index() % 2 * 4;
      const half* key = row(HeadKind::kKey, position);
#pragma unroll
      for (int j = 0; j < kHeadSize / 32; ++j) {
        if (position >= first)
          keys[i][j] = *reinterpret_cast<const uint4*>(key + (4 * j + place_in_quad()) * run_stride);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int position = 4 * i + place_in_quad();
      const half* value = row(HeadKind::kValue, position);
      if (position >= first)
        values[i] = *reinterpret_cast<const uint4*>(value + (8 * team + quad_index()) * run_stride);
    }
  }
};

// A warp's online softmax. Quad h has the scores of head h; the outputs are transposed, with two heads in each lane.
template <int kHeadSize>
struct RunningAttention {
  float outputs[kTeamValues / 16][4] = {};
  float highest = -INFINITY;
  float weight = 0;

  __device__ void add(const CacheStep<kHeadSize>& step, const half* query, int positions, float log2_scale) {
    float products[2][4] = {};
#pragma unroll
    for (int j = 0; j < kHeadSize / 32; ++j) {
      const uint4 q = reinterpret_cast<const uint4*>(query)[4 * j + place_in_quad()];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        mma(products[i], {q.x, 0, q.y, 0}, step.keys[i][j].x, step.keys[i][j].y);
        mma(products[i], {q.z, 0, q.w, 0}, step.keys[i][j].z, step.keys[i][j].w);
      }
    }
    float scores[4];
    float bound = highest;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scores[i] = 4 * i + place_in_quad() < positions ? __fmul_rn(products[i / 2][i % 2], log2_scale) : -INFINITY;
      bound = fmaxf(bound, scores[i]);
    }
    bound = lanes_max<4>(bound);
    const float decay = fast_exp2(highest - bound);
    highest = bound;
#pragma unroll
    for (float& score : scores) score = fast_exp2(score - bound);
    weight = fmaf(weight, decay, (scores[0] + scores[1]) + (scores[2] + scores[3]));

    const float decays[2] = {__shfl_sync(kAllLanes, decay, 8 * place_in_quad()),
                             __shfl_sync(kAllLanes, decay, 8 * place_in_quad() + 4)};
#pragma unroll
    for (int j = 0; j < kTeamValues / 16; ++j) {
      const auto word = [&](int i) { return word_of(step.values[i], j); };
#pragma unroll
      for (int i = 0; i < 4; ++i) outputs[j][i] *= decays[i % 2];
      mma(outputs[j],
          {__byte_perm(word(0), word(1), 0x5410), __byte_perm(word(0), word(1), 0x7632),
           __byte_perm(word(2), word(3), 0x5410), __byte_perm(word(2), word(3), 0x7632)},
          round_pair(scores[0], scores[1]), round_pair(scores[2], scores[3]));
    }
  }

  __device__ void store(AttentionScratch<kHeadSize>& scratch, int team, int warp, int heads) const {
    const float total = lanes_sum<4>(weight);
    if (team == 0 && quad_index() < heads && place_in_quad() == 0) {
      *reinterpret_cast<float2*>(&scratch.partials[quad_index()][warp][kHeadSize]) = {highest, total};
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (2 * place_in_quad() + i >= heads) break;
      float* row = scratch.partials[2 * place_in_quad() + i][warp] + team * kTeamValues + 8 * quad_index();
#pragma unroll
      for (int j = 0; j < kTeamValues / 16; j += 2) {
        *reinterpret_cast<float4*>(row + 2 * j) = {outputs[j][i], outputs[j][2 + i], outputs[j + 1][i],
                                                   outputs[j + 1][2 + i]};
      }
    }
  }
};

template <int kHeadSize>
class DecodeAttention {
 public:
  __device__ explicit DecodeAttention(const Worker& worker)
      : worker_(worker),
        arguments_(worker.arguments),
        stage_(worker.stage),
        attention_(stage_.attention),
        scratch_(*reinterpret_cast<AttentionScratch<kHeadSize>*>(worker.scratch)),
        warp_(worker.warp) {}

  // Every split is done before any merge, so that no block waits for work that it has yet to do itself.
  __device__ void run() const {
    const int bundles = uniform(stage_.bundles), heads = uniform(attention_.heads);
    int unit = gridDim.x - 1 - blockIdx.x;  // the last blocks have the fewest row tiles
    bool has_splits = false;
#pragma unroll 1
    for (int token = 0; token < arguments_.batch.tokens; ++token) {
      const Splitting splitting = splitting_of(token);
      for (; unit < bundles * splitting.count; unit += gridDim.x)
        attend(token, unit % bundles, unit / bundles, splitting);
      unit -= bundles * splitting.count;
      has_splits |= splitting.count > 1;
    }
    if (!has_splits) return;
    for (int i = blockIdx.x + warp_ * gridDim.x; i < arguments_.batch.tokens * heads; i += kWorkerWarps * gridDim.x) {
      const int token = i / heads, count = splitting_of(token).count;
      if (count > 1) merge(token, i % heads, count);
    }
  }

 private:
  static constexpr int kPartialFloats = partial_floats(kHeadSize);

  struct Splitting {
    int count, positions;
  };

  __device__ Splitting splitting_of(int token) const {
    const int context = arguments_.slots[token].position + 1;
    if (!is_split(arguments_.slots[token])) return {1, context};
    const int positions = round_up(divide_up(context, uniform(stage_.most_splits)), kRoundPositions);
    return {divide_up(context, positions), positions};
  }

  __device__ Relay splits() const {
    return {arguments_.splits, arguments_.splits_stride, stage_.output.tag, Relay::kTagMask};
  }
  __device__ static int lane_element() { return 4 * lane_index() % kHeadSize; }
  __device__ int partial_column(int split, int head) const {
    return (split * attention_.heads + head) * kPartialFloats;
  }

  __device__ void attend(int token, int bundle, int split, Splitting splitting) const {
    const TokenSlot slot = arguments_.slots[token];
    const int team = warp_ / kTeamWarps, member = warp_ % kTeamWarps;
    const int group = uniform(stage_.group), kv_heads = uniform(attention_.kv_heads), kv_head = bundle % kv_heads;
    const int first_in_group = bundle / kv_heads * kBundleHeads;
    const int first_head = kv_head * group + first_in_group, heads = min(kBundleHeads, group - first_in_group);
    const int end = min((split + 1) * splitting.positions, slot.position + 1);
    const auto cached = [&](HeadKind kind, int position) {
      const int page = arguments_.batch.pages[slot.first_page + position / kPageTokens];
      return cache_row<kHeadSize>(attention_, page, kv_head, kind, position % kPageTokens);
    };
    CacheStep<kHeadSize> step{};
    const auto load_step = [&](int first) {
      const half *keys = cached(HeadKind::kKey, first), *values = cached(HeadKind::kValue, first);
      step.load(
          team, 0,
          [&](HeadKind kind, int row) {
            return (kind == HeadKind::kKey ? keys : values) + row / 8 * 8 * kHeadSize + row % 8 * 8;
          },
          kCacheRunStride);
    };
    const auto prefetch_step = [&](int first) {
      if (first < end && team == 0 && lane_index() < 2) {
        prefetch_to_l2(cached(lane_index() == 0 ? HeadKind::kKey : HeadKind::kValue, first),
                       kStepPositions * kHeadSize * sizeof(half));
      }
    };

    // The cache is on its way while the previous stage finishes.
    const bool has_values = team * kTeamValues < kHeadSize;
    int first = has_values ? split * splitting.positions + member * kStepPositions : end;
    if (first < end) load_step(first);
    prefetch_step(first + kRoundPositions);

    const Relay input = stage_.input;
    // The last warps have the least of the cache to load.
    if (const int row = kWorkerWarps - 1 - warp_; row < heads + (end > slot.position ? 2 : 0)) {
      const HeadKind kind = row < heads ? HeadKind::kQuery : row == heads ? HeadKind::kKey : HeadKind::kValue;
      Head<kHeadSize> head(attention_, arguments_.batch, token, kind, row < heads ? first_head + row : kv_head);
      half* const destination = cached(kind, slot.position);
      input.await(
          [&](auto fresh) { head.load([&](int column) { return fresh(Relay::peek(input.at(token, column))); }); });
      head.normalize_and_rotate();
      head.store(row < heads ? scratch_.queries[row] : row == heads ? scratch_.key : scratch_.value);
      if (row >= heads && first_in_group == 0) head.store(destination, kCacheRunStride);
    }
    Worker::sync();
    worker_.note(Moment::kInputArrived);

    RunningAttention<kHeadSize> running;
    while (first < end) {
      prefetch_step(first + 2 * kRoundPositions);
      if (first + kStepPositions > slot.position) {
        // The new row is not in the cache in time. It also replaces the masked rows after it, which may hold anything.
        step.load(
            team, slot.position - first,
            [&](HeadKind kind, int) { return kind == HeadKind::kKey ? scratch_.key : scratch_.value; }, 8);
      }
      running.add(step, scratch_.queries[min(quad_index(), heads - 1)], end - first, attention_.log2_scale);
      first += kRoundPositions;
      if (first < end) load_step(first);
    }
    if (has_values) running.store(scratch_, team, member, heads);
    Worker::sync();
    worker_.note(Moment::kSummed);
    if (warp_ < heads) finish_split(token, first_head + warp_, split, splitting.count);
    Worker::sync();
  }

  __device__ void finish_split(int token, int head, int split, int count) const {
    Partial parts[kTeamWarps];
#pragma unroll
    for (int i = 0; i < kTeamWarps; ++i) {
      const float* row = scratch_.partials[warp_][i];
      parts[i] = {*reinterpret_cast<const float4*>(row + lane_element()), row[kHeadSize], row[kHeadSize + 1]};
    }
    Partial total;
    // The highest score is an exponent, so it must be exact as it is sent.
    total.absorb(parts, splits().untagged(total.highest_with(parts)));
    if (count == 1) return send(token, head, total);
    const int column = partial_column(split, head);
    if (4 * lane_index() < kHeadSize) splits().send(token, column + lane_element(), total.values);
    if (lane_index() == 0) splits().send(token, column + kHeadSize, float2{total.highest, total.weight});
  }

  __device__ void merge(int token, int head, int count) const {
    constexpr int kAtOnce = 8;
    Partial total;
    for (int first = 0; first < count; first += kAtOnce) {
      Partial parts[kAtOnce];
      float highest, weight;  // lane i has part i's
      splits().await([&](auto fresh) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const int column = partial_column(min(first + i, count - 1), head);
          parts[i].values = fresh(Relay::peek_four(splits().at(token, column + lane_element())));
        }
        const int column = partial_column(min(first + lane_index() % kAtOnce, count - 1), head) + kHeadSize;
        highest = fresh(Relay::peek(splits().at(token, column)));
        weight = fresh(Relay::peek(splits().at(token, column + 1)));
      });
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        parts[i].highest = first + i < count ? __shfl_sync(kAllLanes, highest, i) : -INFINITY;
        parts[i].weight = __shfl_sync(kAllLanes, weight, i);
      }
      total.absorb(parts, total.highest_with(parts));
    }
    send(token, head, total);
  }

  __device__ void send(int token, int head, const Partial& total) const {
    if (4 * lane_index() < attention_.head_size)
      stage_.output.send(token, head * attention_.head_size + lane_element(), total.result());
  }

  const Worker& worker_;
  const DecodeArguments& arguments_;
  const DecodeStage& stage_;
  const Attention& attention_;
  AttentionScratch<kHeadSize>& scratch_;
  const int warp_;
};

}  // namespace quern::cuda
