// Draws as kernels of their own. The grid is [task][part].
#include "backends/cuda/sampling/sampler.h"

#include <algorithm>

#include "backends/cuda/overlap.cuh"
#include "backends/cuda/sampling/shared_draw.cuh"

namespace quern::cuda {
namespace {

constexpr int kResidentBlocks = 2;
constexpr int kLeastParts = 4;

template <bool kSurveys>
__global__ void __launch_bounds__(kDrawThreads, kResidentBlocks)
    draw_parts(const __grid_constant__ DrawArguments arguments, const DrawTask* tasks) {
  __shared__ DrawBlock block;
  await_previous_kernel();
  const DrawTask task = tasks[blockIdx.y];
  SharedDraw draw(arguments, task, blockIdx.x, gridDim.x, block);
  kSurveys ? draw.survey() : draw.choose();
}

}  // namespace

void draw_tokens(const Launch& launch, const DrawArguments& arguments, std::span<const DrawTask> tasks) {
  if (tasks.empty()) return;
  const int rows = static_cast<int>(tasks.size());
  const dim3 blocks(std::clamp(kResidentBlocks * launch.multiprocessors() / rows, kLeastParts, kMaxDrawParts / 2),
                    rows);
  launch_overlapped<draw_parts<true>>(launch, blocks, kDrawThreads, 0, arguments, tasks.data());
  launch_overlapped<draw_parts<false>>(launch, blocks, kDrawThreads, 0, arguments, tasks.data());
}

}  // namespace quern::cuda
