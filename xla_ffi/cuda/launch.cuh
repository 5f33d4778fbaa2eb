// Launching kernels, and dividing their scratch buffer.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

#include "xla_ffi/cuda/operations.h"

namespace jaxops::cuda {

// Tests lower this limit, so that small problems reach the loops that stride over the grid.
#ifndef JAXOPS_MAX_GRID_SIZE
#define JAXOPS_MAX_GRID_SIZE 65535
#endif
// The most blocks along y or z. Kernels that take any count along x stride over a longer range.
inline constexpr int64_t kMaxGridSize = JAXOPS_MAX_GRID_SIZE;

// The second argument of __launch_bounds__ that gives each thread this many registers. The limits
// are those at which the code for sm_90 just fits, so other architectures get half as many more.
__host__ __device__ constexpr int GetResidentBlockCount(int block_size, int register_limit) {
  constexpr int kRegisterFileSize = 65536;
#if __CUDA_ARCH__ == 900
  constexpr int kPercent = 100, kMaxResidentThreads = 2048;
#elif __CUDA_ARCH__ == 750
  constexpr int kPercent = 150, kMaxResidentThreads = 1024;
#else
  constexpr int kPercent = 150, kMaxResidentThreads = 1536;
#endif
  const int thread_count = kRegisterFileSize / (register_limit * kPercent / 100);
  return (thread_count < kMaxResidentThreads ? thread_count : kMaxResidentThreads) / block_size;
}

#define JAXOPS_LAUNCH_BOUNDS(block_size, register_limit) \
  __launch_bounds__(block_size, GetResidentBlockCount(block_size, register_limit))

struct Grid {
  dim3 block_counts;
  int block_size = kMaxBlockSize;
};

template <class... Parameters, class... Arguments>
void LaunchKernel(cudaStream_t stream, const Grid& grid, void (*kernel)(Parameters...),
                  const Arguments&... arguments) {
  cudaLaunchConfig_t config = {};
  config.gridDim = grid.block_counts;
  config.blockDim = dim3(grid.block_size);
  config.stream = stream;
  ThrowIfFailed(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// A one-dimensional grid for a kernel that calls ForEachInGrid with this count.
inline Grid MakeStridedGrid(int64_t count) {
  return {dim3(std::clamp<int64_t>(CeilDiv(count, kMaxBlockSize), 1, kMaxGridSize))};
}

// Calls f(i) for each i in [0, count), distributed over the threads of `block_count` blocks.
template <class F>
__device__ void ForEachInBlocks(uint32_t block, uint32_t block_count, int64_t count, const F& f) {
  const int64_t stride = int64_t{block_count} * blockDim.x;
#pragma unroll 1
  for (int64_t i = int64_t{block} * blockDim.x + threadIdx.x; i < count; i += stride) f(i);
}

// ForEachInBlocks over the blocks that have this block's blockIdx.z.
template <class F>
__device__ void ForEachInPlane(int64_t count, const F& f) {
  ForEachInBlocks(blockIdx.y * gridDim.x + blockIdx.x, gridDim.x * gridDim.y, count, f);
}

template <class F>
__device__ void ForEachInGrid(int64_t count, const F& f) {
  ForEachInBlocks((blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x,
                  gridDim.x * gridDim.y * gridDim.z, count, f);
}

// Allocates consecutive parts of the scratch buffer. Without a buffer, it only adds up their sizes.
class Arena {
 public:
  Arena() = default;
  explicit Arena(const LaunchContext& context)
      : data_(context.scratch), capacity_bytes_(context.scratch_bytes) {}

  template <class T>
  T* Allocate(int64_t count) {
    constexpr int64_t kAlignment = 256;
    const int64_t offset = used_bytes_;
    used_bytes_ += CeilDiv(count * sizeof(T), kAlignment) * kAlignment;
    if (used_bytes_ > capacity_bytes_) {
      throw std::invalid_argument("expected at least " + std::to_string(used_bytes_) +
                                  " bytes of scratch, got " + std::to_string(capacity_bytes_));
    }
    return data_ ? reinterpret_cast<T*>(data_ + offset) : nullptr;
  }

  int64_t used_bytes() const { return used_bytes_; }

 private:
  std::byte* data_ = nullptr;
  int64_t capacity_bytes_ = INT64_MAX;
  int64_t used_bytes_ = 0;
};

}  // namespace jaxops::cuda
