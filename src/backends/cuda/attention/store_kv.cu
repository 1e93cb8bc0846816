#include "backends/cuda/attention/caller_views.cuh"
#include "backends/cuda/attention/operation_kernels.h"
#include "backends/cuda/overlap.cuh"

namespace quern::cuda {
namespace {

constexpr int kWarps = 4;

struct StoreArguments {
  HeadsView keys, values;
  PagedView paged;
  int tokens;
  int bands;  // the most that a sequence's tokens and the rest of their page touch
  int64_t matrices;
};

// A warp takes a band of a matrix, and a quad a row of it. The rest of the last page's values become zeros: attention
// multiplies them by zero, which wouldn't cancel a NaN that the page's last user left.
template <class Layout>
__global__ void __launch_bounds__(kWarps* kWarpSize) store_bands(const __grid_constant__ StoreArguments arguments) {
  const PagedView& paged = arguments.paged;
  await_previous_kernel();
  for (int64_t task = int64_t{blockIdx.x} * kWarps + warp_index(); task < arguments.matrices * arguments.bands;
       task += int64_t{gridDim.x} * kWarps) {
    const int matrix = task % (2 * paged.kv_heads), kv_head = matrix % paged.kv_heads;
    const int64_t band = task / (2 * paged.kv_heads), sequence = band / arguments.bands;
    const HeadKind kind = matrix < paged.kv_heads ? HeadKind::kKey : HeadKind::kValue;
    const int64_t start = PagedView::entry(paged.starts, sequence);
    if (start < 0 || start >= paged.capacity) continue;
    const int64_t end = start + arguments.tokens, first = (start / kBandRows + band % arguments.bands) * kBandRows;
    const int64_t written_end = kind == HeadKind::kKey ? end : round_up(end, kPageTokens);
    if (first >= written_end || first >= paged.capacity) continue;

    const int64_t page = paged.page(sequence, first / kPageTokens), position = first + quad_index();
    const HeadsView& source = kind == HeadKind::kKey ? arguments.keys : arguments.values;
    const int64_t head = source.offset(sequence, position - start, kv_head);
    const auto element = [](int i) { return (4 * i + place_in_quad()) * kRunElements; };
    float runs[Layout::kRuns / 4][kRunElements];
    source.load(
        runs, [&](int) { return head; },
        [&](int i) { return position >= start && position < end ? element(i) : source.size; });
    std::byte* const target = paged.has(page) && position >= start
                                  ? Layout::keys(paged.cache, paged.kv_heads, page, kv_head) + Layout::offset_of(kind)
                                  : nullptr;
#pragma unroll
    for (int i = 0; i < Layout::kRuns / 4; ++i) Layout::store(target, position, element(i), runs[i]);
  }
}

}  // namespace

void store_in_cache(const Launch& launch, const StoreKvCall& call) {
  const int64_t tokens = call.keys.shape[1];
  const StoreArguments arguments{.keys = HeadsView(call.keys),
                                 .values = HeadsView(call.values),
                                 .paged = {call.cache, call.sequences},
                                 .tokens = static_cast<int>(tokens),
                                 .bands = static_cast<int>(divide_up(tokens - 1, kBandRows) + kPageBands),
                                 .matrices = call.keys.shape[0] * call.cache.kv_heads * 2};
  const auto blocks = std::min<int64_t>(divide_up(arguments.matrices * arguments.bands, kWarps), INT_MAX);
  visit_layout(call.cache, [&]<class Layout>(Layout) {
    launch_overlapped<store_bands<Layout>>(launch, blocks, kWarps * kWarpSize, 0, arguments);
  });
}

}  // namespace quern::cuda
