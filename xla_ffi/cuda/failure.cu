#include "xla_ffi/cuda/failure.cuh"

namespace jaxops::cuda {
namespace {

__global__ void FailureCheckKernel(const __grid_constant__ FailureHandler failure) {
  if (failure.flag.IsRaised()) failure.RecordAndPoison();
}

}  // namespace

void LaunchFailureCheck(cudaStream_t stream, int64_t slice_size, const FailureHandler& failure) {
  // It nearly always has nothing to do, so it takes few blocks.
  constexpr int64_t kBlockCount = std::min<int64_t>(64, kMaxGridSize);
  LaunchKernel(stream, {dim3(CeilDiv(kBlockCount, slice_size), 1, slice_size)}, FailureCheckKernel,
               failure);
}

}  // namespace jaxops::cuda
