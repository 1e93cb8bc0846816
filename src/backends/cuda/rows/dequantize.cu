// Weights as a file stores them, turned into floats.
//
// A thread block copies some of a format's blocks to shared memory. Each thread decodes a slice of 32 weights, and a
// warp has the same slice of 32 blocks. So a weight's place is a constant, and the format's accessors fold to a shift
// and a mask. The results pass through shared memory once more, so that neighbouring threads write neighbours.
#include "backends/cuda/rows/row_operations.h"
#include "backends/cuda/rows/row_parts.cuh"
#include "backends/row_walks.h"
#include "formats/formats.h"

namespace quern::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kSliceWeights = 32;
constexpr int kPassWeights = kThreads * kSliceWeights;
// What is left for blocks of the shared memory that a kernel can have without asking.
constexpr int kTileBytes = (48 << 10) - kPassWeights * sizeof(float) - 64;

enum : uint8_t { kOut, kSource, kId, kOperands };

// With ids, the rows of a table that they pick.
struct Source {
  const std::byte* data;
  const void* ids;
  DataType id_type;
  int64_t rows, row_bytes;

  // Null if an id is out of range.
  [[nodiscard]] __device__ const std::byte* find(const Offsets<kOperands>& at) const {
    if (ids == nullptr) return data + at[kSource];
    const int64_t id = load_index(ids, id_type, at[kId]);
    return id >= 0 && id < rows ? data + id * row_bytes + at[kSource] : nullptr;
  }
};

struct BlocksTask {
  Source source;
  Walk<kOperands> blocks;
  std::byte* out;
  DataType type;
  int element_bytes;
  int64_t stride;
  bool is_packed;
  int tiles_ahead = 0;
};

// What is read in place of a block that doesn't exist. Its weights are NaN.
__device__ const uint32_t kNoBlock[kThreads] = {};

// Calls visit(value) with a value from kFirst to below kEnd, usable as a template argument.
template <int kFirst, int kEnd, class Visit>
__device__ __forceinline__ void as_constant(int value, Visit visit) {
  constexpr int kMiddle = (kFirst + kEnd) / 2;
  if constexpr (kMiddle == kFirst) {
    visit(std::integral_constant<int, kFirst>{});
  } else if (value < kMiddle) {
    as_constant<kFirst, kMiddle>(value, visit);
  } else {
    as_constant<kMiddle, kEnd>(value, visit);
  }
}

template <class Block>
class BlockTile {
 public:
  // An odd number, so that a warp's blocks start in different banks.
  static constexpr int kSlotWords = divide_up(sizeof(Block), 4) | 1;
  static constexpr int kPassBlocks = kPassWeights / Block::kBlockWeights;
  // Several passes share the wait for their blocks.
  static constexpr int kPasses = std::min<int>(kTileBytes / kPassBlocks / (4 * kSlotWords + 2 * sizeof(void*)), 4);
  static constexpr int kBlocks = kPasses * kPassBlocks;

  [[nodiscard]] __device__ bool has_pass(int pass) const {
    return pass < kPasses && (pass == 0 || targets_[pass * kPassBlocks] != nullptr);
  }

  // Starts a later tile's blocks on their way to L2, since a single pass has too few in flight.
  __device__ static void prefetch(const BlocksTask& task) {
#pragma unroll 1
    for (int i = threadIdx.x; i < kBlocks; i += kThreads) {
      const int64_t index = (int64_t{blockIdx.x} + task.tiles_ahead) * kBlocks + i;
      const std::byte* source = index < task.blocks.count() ? task.source.find(task.blocks[index]) : nullptr;
      if (source == nullptr) return;
#pragma unroll
      for (int byte = 0; byte < sizeof(Block); byte += 32) prefetch_line(source + byte);
    }
  }

  __device__ void find_blocks(const BlocksTask& task) {
#pragma unroll 1
    for (int i = threadIdx.x; i < kBlocks; i += kThreads) {
      const void* source = nullptr;
      std::byte* target = nullptr;
      if (const int64_t index = int64_t{blockIdx.x} * kBlocks + i; index < task.blocks.count()) {
        const Offsets<kOperands> at = task.blocks[index];
        source = task.source.find(at);
        target = task.out + at[kOut] * task.element_bytes;
      }
      sources_[i] = source != nullptr ? source : kNoBlock;
      targets_[i] = target;
    }
    if (kHasLevelTable<Block> && threadIdx.x < std::size(levels_)) {
      levels_[threadIdx.x] = static_cast<float>(level_of<Block>(threadIdx.x) - Block::kCodeBias);
    }
  }

  // Blocks are only as aligned as their structs. Each thread takes the same unit of several, and has all in flight.
  __device__ void fetch() {
    using Unit =
        std::conditional_t<alignof(Block) == 1, uint8_t, std::conditional_t<alignof(Block) == 2, uint16_t, uint32_t>>;
    constexpr int kUnits = sizeof(Block) / sizeof(Unit);
    constexpr int kAtOnce = kThreads / kUnits;
    constexpr int kTurns = divide_up(kBlocks, kAtOnce);
    const int first = threadIdx.x / kUnits, unit = threadIdx.x % kUnits;
    if (first >= kAtOnce) return;
    const auto for_each_turn = [&](auto visit) {
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        if ((turn + 1) * kAtOnce <= kBlocks || first + turn * kAtOnce < kBlocks) visit(turn, first + turn * kAtOnce);
      }
    };
    Unit units[kTurns];
    for_each_turn([&](int turn, int i) { units[turn] = __ldg(static_cast<const Unit*>(sources_[i]) + unit); });
    for_each_turn([&](int turn, int i) { reinterpret_cast<Unit*>(slots_[i].words)[unit] = units[turn]; });
  }

  // Of the thread's slice, with the bits of weight_of(). Only finding codes and scales is compiled for each slice, or
  // the kernel wouldn't fit the instruction cache.
  __device__ void decode(int pass, float (&weights)[kSliceWeights]) const {
    constexpr int kGroupWeights = std::min(Block::kGroupWeights, kSliceWeights);
    const int slice = kSlices > 1 ? warp_index() & (kSlices - 1) : 0;
    const unsigned first = pass * kPassBlocks + stretch() * kStretchWeights / Block::kBlockWeights;
    int codes[kSliceWeights];
    GroupScaling<Block> groups[kSliceWeights / kGroupWeights];
    as_constant<0, kSlices>(slice, [&](auto constant) QUERN_INLINE {
      // Copies make the compiler load whole words, and only those that it needs.
      Slot own[kStretchWeights / Block::kBlockWeights];
#pragma unroll
      for (int i = 0; i < std::size(own); ++i) {
#pragma unroll
        for (int word = 0; word < std::size(own[i].words); ++word) own[i].words[word] = slots_[first + i].words[word];
      }
#pragma unroll
      for (int i = 0; i < kSliceWeights; ++i) {
        const int place = (constant * kSliceWeights + i) % Block::kBlockWeights;
        const Block& block = own[i / Block::kBlockWeights].block;
        codes[i] = code_of(block, place);
        if (i % kGroupWeights == 0) groups[i / kGroupWeights] = {block, place / Block::kGroupWeights};
      }
    });
#pragma unroll
    for (int i = 0; i < kSliceWeights; ++i) {
      GroupScaling<Block>& group = groups[i / kGroupWeights];
      if (i % kGroupWeights == 0 && sources_[first + i / Block::kBlockWeights] == kNoBlock) group.scale = NAN;
      // This is quicker than a conversion.
      const float own_level = __int_as_float(codes[i] | 0x4b000000) - (0x1p23F + Block::kCodeBias);
      weights[i] = group.weight(kHasLevelTable<Block> ? levels_[codes[i]] : own_level);
    }
  }

  // `words` are the thread's slice as Elements, and `exchange` has room for all slices.
  template <class Element, int kWords>
  __device__ void write(int pass, const uint32_t (&words)[kWords], const BlocksTask& task, uint4* exchange) const {
    constexpr unsigned kLength = sizeof(uint4) / sizeof(Element);
    // This puts the same vector of neighbouring stretches in different banks.
    const auto vector = [&](unsigned index) -> uint4& {
      return exchange[index ^ index / std::max(kStretchWeights / kLength, 8U) % 8];
    };
    const unsigned slice = stretch() * kSlices + threadIdx.x / kWarpSize % kSlices;
    if (pass > 0) __syncthreads();
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      vector((slice * kWords + i) / 4) = {words[i], words[i + 1], words[i + 2], words[i + 3]};
    }
    __syncthreads();
    // Calls visit(weight, its target) for the thread's turn-th, if it has one.
    const auto take_turn = [&](unsigned turn, unsigned step, int64_t stride, auto visit) {
      const unsigned weight = (threadIdx.x + turn * kThreads) * step;
      auto* target = reinterpret_cast<Element*>(targets_[pass * kPassBlocks + weight / Block::kBlockWeights]);
      if (target == nullptr) return;
      __builtin_assume(__isGlobal(target));
      visit(weight, target + threadIdx.x * step % Block::kBlockWeights * stride);
    };
    if (task.is_packed) {
#pragma unroll
      for (unsigned turn = 0; turn < kSliceWeights / kLength; ++turn) {
        take_turn(turn, kLength, 1, [&](unsigned weight, Element* target) {
          *reinterpret_cast<uint4*>(target) = vector(weight / kLength);
        });
      }
    } else {
#pragma unroll 1
      for (unsigned turn = 0; turn < kSliceWeights; ++turn) {
        take_turn(turn, 1, task.stride, [&](unsigned weight, Element* target) {
          *target = reinterpret_cast<const Element*>(&vector(weight / kLength))[weight % kLength];
        });
      }
    }
  }

 private:
  // A stretch is a block, or as many as make a slice. The lanes of a warp have neighbouring stretches.
  static constexpr int kStretchWeights = std::max(Block::kBlockWeights, kSliceWeights);
  static constexpr int kSlices = kStretchWeights / kSliceWeights;
  static_assert(kThreads % kStretchWeights == 0);

  __device__ static unsigned stretch() { return threadIdx.x / (kWarpSize * kSlices) * kWarpSize + lane_index(); }

  union Slot {
    Block block;
    uint32_t words[kSlotWords];
  };

  float levels_[16];
  const void* sources_[kBlocks];
  std::byte* targets_[kBlocks];
  Slot slots_[kBlocks];
};

template <class Block>
__global__ void __launch_bounds__(kThreads, 5) decode_blocks(const __grid_constant__ BlocksTask task) {
  __shared__ BlockTile<Block> tile;
  extern __shared__ uint4 exchange[];
  tile.find_blocks(task);
  __syncthreads();
  tile.fetch();
  __syncthreads();
#pragma unroll 1
  for (int pass = 0; tile.has_pass(pass); ++pass) {
    float weights[kSliceWeights];
    tile.decode(pass, weights);
    if (task.type == DataType::kF32) {
      uint32_t words[kSliceWeights];
#pragma unroll
      for (int i = 0; i < kSliceWeights; ++i) words[i] = __float_as_uint(weights[i]);
      tile.template write<uint32_t>(pass, words, task, exchange);
    } else {
      uint32_t pairs[kSliceWeights / 2];
#pragma unroll
      for (int i = 0; i < kSliceWeights; i += 2) pairs[i / 2] = narrow_pair(weights[i], weights[i + 1], task.type);
      tile.template write<uint16_t>(pass, pairs, task, exchange);
    }
  }
  if (BlockTile<Block>::kPasses == 1 && task.tiles_ahead > 0) tile.prefetch(task);
}

struct FloatsTask {
  Source source;
  Walk<kOperands> rows;
  RowParts parts;
  Operand out, table;
  int64_t out_stride, table_stride;
};

__global__ void __launch_bounds__(kThreads) pick_float_rows(const __grid_constant__ FloatsTask task) {
  const Part part = task.parts.part();
  const Offsets<kOperands> at = task.rows[part.row];
  const int count = task.parts.count(part);
  Operand row = task.table;
  row.data = const_cast<std::byte*>(task.source.find(at));
  Share share;
  if (row.data != nullptr) {
    load_share(row, part.first * task.table_stride, count, share);
  } else {
    over_share([&](int i) { share[i] = NAN; });
  }
  store_share(task.out, at[kOut] + part.first * task.out_stride, count, share);
}

template <class Block>
void decode(const Source& source, Axes<kOperands> axes, int64_t block_stride, const Tensor& out, Stream stream) {
  axes.add({out.shape[3] / Block::kBlockWeights, {Block::kBlockWeights * out.strides[3], block_stride, 0}});
  const int bytes = size_of(out.type);
  BlocksTask task{source, Walk(axes),     static_cast<std::byte*>(out.data), out.type,
                  bytes,  out.strides[3], has_aligned_runs(out, 16 / bytes)};
  const Launch launch(out.device, stream);
  // With ids, looking ahead costs more than it saves if it takes many of them.
  if (source.ids == nullptr || (BlockTile<Block>::kBlocks <= kThreads && out.shape[3] >= kWarpSize * kSliceWeights)) {
    task.tiles_ahead = 8 * launch.multiprocessors();
  }
  decode_blocks<Block>
      <<<blocks_for(task.blocks.count(), BlockTile<Block>::kBlocks), kThreads, kPassWeights * bytes, launch.stream()>>>(
          task);
  check(cudaGetLastError(), "launching dequantization");
}

void pick_floats(const Source& source, const Axes<kOperands>& axes, const ConstTensor& table, const Tensor& out,
                 Stream stream) {
  const int64_t columns = out.shape[3];
  const RowParts parts(axes.elements(), columns, team_threads(columns, kThreads), are_packed(table, out));
  const FloatsTask task{source,         Walk(axes),      parts, parts.operand(out), parts.operand(table),
                        out.strides[3], table.strides[3]};
  const Launch launch(out.device, stream);
  pick_float_rows<<<parts.grid(parts.block()), parts.block(), 0, launch.stream()>>>(task);
  check(cudaGetLastError(), "launching a look-up of rows");
}

}  // namespace

void CudaRows::dequantize(const Blocks& blocks, const Tensor& out, Stream stream) const {
  visit_format(blocks.format, [&]<class Block>(std::type_identity<Block>) {
    if constexpr (Block::kClass == CodeClass::kFloat) {
      copy(as_tensor(blocks, Block::kType), out, stream);
    } else {
      decode<Block>({static_cast<const std::byte*>(blocks.data)},
                    Axes<kOperands>::of(out.shape, 3, {out.strides, blocks.strides}), blocks.strides[3], out, stream);
    }
  });
}

void CudaRows::get_rows(const Blocks& table, const ConstTensor& ids, const Tensor& out, Stream stream) const {
  const Source source{static_cast<const std::byte*>(table.data), ids.data, ids.type, table.shape[2], table.strides[2]};
  const auto axes = picked_rows(ids, out);
  visit_format(table.format, [&]<class Block>(std::type_identity<Block>) {
    if constexpr (Block::kClass == CodeClass::kFloat) {
      pick_floats(source, axes, as_tensor(table, Block::kType), out, stream);
    } else {
      decode<Block>(source, axes, table.strides[3], out, stream);
    }
  });
}

}  // namespace quern::cuda
