#pragma once

#include <map>

#include "backends/cuda/runtime.h"
#include "backends/cuda/stage.h"

namespace quern::cuda {

struct SourceRows;

// Reorders matrices into tiles, on the device. The stream must finish before the packer goes.
class Packer {
 public:
  explicit Packer(Arena& arena) : arena_(arena) {}

  // For Epilogue::kGate the projections are the gate and the up matrix, in one format. Otherwise each is a part.
  // Their rows may be those of several matrices.
  PackedMatrix pack(const std::vector<const Projection*>& projections, Epilogue epilogue, int matrices = 1);
  // Four-dimensional blocks, as a stack of matrices.
  PackedMatrix pack(const Blocks& blocks);

 private:
  PackedMatrix pack_parts(std::span<SourceRows> parts);
  int place_codebook(Format format);
  void reserve_staging(size_t bytes);
  const std::byte* stage(const void* data, size_t bytes);

  Arena& arena_;
  DeviceMemory staging_;
  size_t staging_bytes_ = 0, staged_bytes_ = 0;
  std::byte* codebooks_ = nullptr;
  int codebook_bytes_ = 0;
  std::map<const void*, int> codebook_places_;
};

}  // namespace quern::cuda
