#include "backends/cuda/form.h"

#include "backends/cuda/runtime.h"

namespace quern::cuda {
namespace {

__global__ void do_nothing() {}

}  // namespace

Form loaded_form() {
  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, do_nothing);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    cudaGetLastError();
    return Form::kNone;
  }
  check(status, "loading kernels");
  return attributes.ptxVersion == 90 ? Form::kHopper : Form::kPortable;
}

}  // namespace quern::cuda
