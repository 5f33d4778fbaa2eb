#include "xla_ffi/cuda/stages.h"

#include <memory>
#include <mutex>
#include <new>
#include <set>
#include <type_traits>
#include <utility>

#include "xla_ffi/common/launch_log.h"

namespace jaxops::cuda {
namespace {

// Mapped and pinned, so that the host reads it without a copy or a wait.
void PinAssertionBuffer() {
  void* memory = nullptr;
  ThrowIfFailed(
      cudaHostAlloc(&memory, sizeof(AssertionBuffer), cudaHostAllocMapped | cudaHostAllocPortable));
  LaunchLog::GetInstance().UseBuffer(new (memory) AssertionBuffer{});
}

// The driver loads a kernel at its first launch, even into a graph that is then discarded. That
// also reaches CUB's kernels, which have no names here.
void LoadKernels(const LaunchFunction& launch_kernels) {
  cudaStream_t stream;
  ThrowIfFailed(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  const auto discard = [](cudaStream_t capturing) {
    cudaGraph_t graph;
    if (cudaStreamEndCapture(capturing, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    cudaStreamDestroy(capturing);
  };
  const std::unique_ptr<std::remove_pointer_t<cudaStream_t>, decltype(discard)> guard(stream);
  ThrowIfFailed(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
  launch_kernels(stream, Recorder{});
}

}  // namespace

void Initialize(const Launch& launch, const LaunchFunction& launch_kernels) {
  static std::once_flag is_pinned;
  std::call_once(is_pinned, PinAssertionBuffer);

  // XLA calls this before every execution. A site stands for an operator and its operands' types,
  // which select the kernels. The lock is not held while the device is waited for.
  static std::mutex mutex;
  static auto& loaded_sites = *new std::set<std::pair<int32_t, int64_t>>;
  const std::pair key{launch.device, launch.site};
  if (const std::scoped_lock lock(mutex); loaded_sites.contains(key)) return;
  LoadKernels(launch_kernels);
  const std::scoped_lock lock(mutex);
  loaded_sites.insert(key);
}

void Execute(const Launch& launch, const LaunchFunction& launch_kernels) {
  launch_kernels(reinterpret_cast<cudaStream_t>(launch.stream),
                 LaunchLog::GetInstance().Add(launch));
}

}  // namespace jaxops::cuda
