// Runs a CUDA operation in XLA's initialize and execute stages.
#pragma once

#include <cstdint>
#include <functional>

#include "xla_ffi/cuda/operations.h"

namespace jaxops::cuda {

using LaunchFunction = std::function<void(cudaStream_t, const Recorder&)>;

// Pins the assertion buffer and loads the kernels that `launch_kernels` would run, without running
// them. Both wait for the device, which deadlocks if a collective is running on it and its peer
// waits for this process. XLA initializes a whole program before it starts any collective.
void Initialize(const Launch& launch, const LaunchFunction& launch_kernels);

// A command buffer replays the kernels with the recorder of their capture.
void Execute(const Launch& launch, const LaunchFunction& launch_kernels);

}  // namespace jaxops::cuda
