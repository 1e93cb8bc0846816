#include "backends/cuda/attention/wide_attention.h"

#include "backends/cuda/attention/stage_attention.cuh"
#include "backends/cuda/overlap.cuh"

namespace quern::cuda {
namespace {

constexpr int kThreads = kSplitMembers * kWarpSize;
constexpr int kResidentBlocks = 2;
constexpr int kMergeWarps = 4;

// The host of StageAttention.
struct WideHost {
  WideAttention stage;
  int heads_in_group, split_limit, splits_stride;
  // Blocks take shares of a token's splits. These count all earlier tokens' shares.
  uint16_t first_shares[kMaxWideAttentionTokens + 1];

  static constexpr int kTeams = 1;
  static constexpr bool kTakesOneSplit = false;
  using Link = Settled;
  __device__ const Attention& attention() const { return stage.attention; }
  __device__ int group() const { return heads_in_group; }
  __device__ int most_splits() const { return split_limit; }
  __device__ const Batch& batch() const { return stage.batch; }
  __device__ Relay input() const { return {stage.input, stage.stride, 0, Relay::kTagMask}; }
  __device__ Relay output() const { return {stage.output, stage.stride, 0, Relay::kTagMask}; }
  __device__ Relay splits() const { return {stage.splits, splits_stride}; }
  __device__ static void await_inputs() { await_previous_kernel(); }
  __device__ static void sync() { __syncthreads(); }
  __device__ static void note_inputs() {}
  __device__ static void note_sums() {}
};

// The grid is [token and share][bundle].
template <class Layout>
__global__ void __launch_bounds__(kThreads, kResidentBlocks) attend_splits(const __grid_constant__ WideHost host) {
  extern __shared__ __align__(128) std::byte memory[];
  int token = 0;
#pragma unroll
  for (int step = kMaxWideAttentionTokens / 2; step > 0; step /= 2)
    token += host.first_shares[token + step] <= blockIdx.y ? step : 0;
  const TokenSlot slot = host.batch().slots[token];
  const Splitting splitting = splitting_of(slot, host.split_limit);
  const int first = host.first_shares[token];
  const SplitRun splits = SplitRun::share(splitting, blockIdx.y - first, host.first_shares[token + 1] - first);
  StageAttention<Layout, WideHost>(host, token)
      .attend(slot, blockIdx.x, splits, *reinterpret_cast<SplitScratch<Layout::kHeadSize>*>(memory), warp_index());
}

// A warp takes a head.
template <class Layout>
__global__ void __launch_bounds__(kMergeWarps* kWarpSize, 1) merge_splits(const __grid_constant__ WideHost host) {
  const int head = blockIdx.x * kMergeWarps + warp_index();
  const int count = splitting_of(host.batch().slots[blockIdx.y], host.split_limit).count;
  await_previous_kernel();
  if (head < host.attention().heads && count > 1) StageAttention<Layout, WideHost>(host, blockIdx.y).merge(head, count);
}

}  // namespace

int wide_split_floats(const Attention& attention, int multiprocessors) {
  return split_floats(attention, multiprocessors);
}

void attend_wide(const Launch& launch, const WideAttention& stage, std::span<const TokenSlot> slots) {
  const Attention& attention = stage.attention;
  WideHost host{stage, attention.heads / attention.kv_heads, most_splits_of(attention, launch.multiprocessors()),
                split_floats(attention, launch.multiprocessors())};
  int64_t positions = 0;
  for (const TokenSlot& slot : slots) positions += slot.position + 1;
  // Two waves of blocks even out the work.
  const int64_t share = 1 + positions * bundles_of(attention) / (2 * kResidentBlocks * launch.multiprocessors());
  int shares = 0;
  for (size_t token = 0; token < slots.size(); ++token) {
    shares += std::clamp<int>((slots[token].position + share / 2) / share, 1,
                              splitting_of(slots[token], host.split_limit).count);
    host.first_shares[token + 1] = shares;
  }
  std::fill(host.first_shares + slots.size() + 1, std::end(host.first_shares), shares);
  visit_stage_layout(attention, [&]<class Layout>(Layout) {
    launch_overlapped<attend_splits<Layout>>(launch, dim3(bundles_of(attention), shares), kThreads,
                                             SplitScratch<Layout::kHeadSize>::bytes(host.heads_in_group), host);
    if (std::ranges::none_of(slots, is_split)) return;
    launch_overlapped<merge_splits<CacheLayout<Layout::kHeadSize>>>(
        launch, dim3(divide_up(attention.heads, kMergeWarps), slots.size()), kMergeWarps * kWarpSize, 0, host);
  });
}

}  // namespace quern::cuda
