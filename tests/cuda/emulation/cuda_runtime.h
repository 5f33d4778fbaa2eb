// The subset of CUDA that the kernels use, for a host compiler. blocks.cc runs the threads.
#pragma once

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <optional>
#include <source_location>
#include <utility>

#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __noinline__
#define __builtin_assume(condition) ((condition) ? void() : emulation::Fail("assumed " #condition))
#define __launch_bounds__(...)
// One block runs at a time.
#define __shared__ static

#define CUDART_VERSION 0

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x_size = 1, unsigned y_size = 1, unsigned z_size = 1)
      : x(x_size), y(y_size), z(z_size) {}
};

struct alignas(8) uint2 {
  uint32_t words[2];
};

struct alignas(16) uint4 {
  uint32_t words[4];
};

inline dim3 gridDim, blockDim, blockIdx, threadIdx;

namespace emulation {

[[noreturn]] void Fail(const char* message);
void Launch(const void* kernel, dim3 grid, unsigned block_size, std::function<void()> body);
void JoinBlock(std::source_location where);

// Waits for the warp, and returns the value that each of its lanes passed.
const uint32_t* JoinWarp(uint32_t value);

}  // namespace emulation

inline void __syncthreads(std::source_location where = std::source_location::current()) {
  emulation::JoinBlock(where);
}

inline uint32_t __shfl_sync(unsigned, uint32_t value, int source, int width) {
  const uint32_t* const values = emulation::JoinWarp(value);
  return values[(threadIdx.x % 32 & -width) + source % width];
}

inline uint32_t __shfl_xor_sync(unsigned, uint32_t value, int mask) {
  const uint32_t* const values = emulation::JoinWarp(value);
  return values[threadIdx.x % 32 ^ mask];
}

bool __any_sync(unsigned, bool vote);

template <class T>
T __ldg(const T* source) {
  return *source;
}

template <class T>
void __stcs(T* target, T value) {
  *target = value;
}

inline int __clz(uint32_t value) { return std::countl_zero(value); }

using std::exp;
using std::fma;

// Threads switch only at barriers and shuffles.
inline int atomicExch(int* address, int value) { return std::exchange(*address, value); }
inline uint32_t atomicAdd(uint32_t* address, uint32_t value) {
  return std::exchange(*address, *address + value);
}

template <class T>
T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
T max(T a, T b) {
  return a < b ? b : a;
}

enum cudaError_t { cudaSuccess };
enum cudaStreamCaptureMode { cudaStreamCaptureModeRelaxed };
inline constexpr unsigned cudaHostAllocPortable = 1, cudaHostAllocMapped = 2,
                          cudaStreamNonBlocking = 1;
using cudaStream_t = struct EmulatedStream*;
using cudaGraph_t = struct EmulatedGraph*;

struct cudaFuncAttributes {};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  emulation::Launch(reinterpret_cast<const void*>(kernel), config->gridDim, config->blockDim.x,
                    [&] { kernel(arguments...); });
  return cudaSuccess;
}

inline cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t) {
  std::memset(data, value, bytes);
  return cudaSuccess;
}

inline cudaError_t cudaHostAlloc(void** data, size_t bytes, unsigned) {
  *data = new std::byte[bytes];
  return cudaSuccess;
}

// XLA's CPU runtime has no initialize stage and no CUDA device, so these are never called.
inline cudaError_t cudaStreamCreateWithFlags(cudaStream_t*, unsigned) { return {}; }
inline cudaError_t cudaStreamDestroy(cudaStream_t) { return {}; }
inline cudaError_t cudaStreamBeginCapture(cudaStream_t, cudaStreamCaptureMode) { return {}; }
inline cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t*) { return {}; }
inline cudaError_t cudaGraphDestroy(cudaGraph_t) { return {}; }
inline cudaError_t cudaSetDevice(int) { return {}; }
inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, auto) { return {}; }
inline const char* cudaGetErrorString(cudaError_t) { return ""; }

// XLA's CPU runtime has no stream.
namespace xla::ffi {

template <class T>
struct PlatformStream;

template <class T>
struct CtxDecoding;

template <>
struct CtxDecoding<PlatformStream<cudaStream_t>> {
  using Type = cudaStream_t;
  static std::optional<Type> Decode(auto&&...) { return nullptr; }
};

}  // namespace xla::ffi
