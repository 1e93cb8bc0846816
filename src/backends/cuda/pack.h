#pragma once

#include "backends/cuda/runtime.h"
#include "backends/cuda/stage.h"

namespace quern::cuda {

struct SourceRows;

// Uploads matrices and reorders them into tiles, on the device.
class Packer {
 public:
  Packer(const Queue& queue, Arena& arena) : queue_(queue), arena_(arena) {}

  // For Epilogue::kGate the projections are the gate and the up matrix. Otherwise they are stacked.
  PackedMatrix pack(const std::vector<const Projection*>& projections, Epilogue epilogue);

 private:
  MatrixPart pack_part(const Projection& first, const Projection& second, SourceRows rows);
  void stage(size_t at, const void* data, size_t bytes);

  const Queue& queue_;
  Arena& arena_;
  DeviceMemory staging_;
  size_t staging_bytes_ = 0;
};

}  // namespace quern::cuda
