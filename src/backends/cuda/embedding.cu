#include "backends/cuda/embedding.cuh"

namespace quern::cuda {
namespace {

__global__ void __launch_bounds__(kWarpSize)
    embed_tokens(const __grid_constant__ Embeddings embeddings, const Batch batch) {
  embed_piece(embeddings, batch, batch.slots[blockIdx.x], blockIdx.x, blockIdx.y);
}

}  // namespace

void embed(const Launch& launch, const Embeddings& embeddings, const Batch& batch) {
  embed_tokens<<<dim3(batch.tokens, embeddings.pieces()), kWarpSize, 0, launch.stream()>>>(embeddings, batch);
  check(cudaGetLastError(), "launching the embedding");
}

}  // namespace quern::cuda
