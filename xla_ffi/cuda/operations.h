// The CUDA operations. Each enqueues its kernels on a stream, and neither blocks nor allocates.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <stdexcept>

#include "xla_ffi/common/assertions.h"
#include "xla_ffi/common/call.h"
#include "xla_ffi/common/messages.h"
#include "xla_ffi/cuda/plan.h"

namespace jaxops::cuda {

struct LaunchContext {
  cudaStream_t stream;
  Recorder recorder;
  std::byte* scratch;
  int64_t scratch_bytes;
};

// For an operation that traverses a compressed index. `schedule` comes from BuildSchedule, for the
// same indptr and `plan.segment_length`, and the scratch buffer has GetScratchBytes(plan) bytes.
struct ScheduledContext : LaunchContext {
  Plan plan;
  BatchedBuffer schedule;
};

void BuildSchedule(const ScheduleCall& call, const LaunchContext& context);

// An invalid index is recorded, and poisons every result of the call.
void Spmm(const SpmmCall& call, const ScheduledContext& context);
void Spmv(const SpmmCall& call, const ScheduledContext& context);
void Sddmm(const SddmmCall& call, const ScheduledContext& context);
void Softmax(const SoftmaxCall& call, const ScheduledContext& context);
void SpmmMinMax(const SpmmCall& call, const ScheduledContext& context);

// Both results in one pass. The calls share their compressed index, and `sddmm.v` is `spmm.b`.
void SpmmBackward(const SpmmCall& spmm, const SddmmCall& sddmm, const ScheduledContext& context);

// The products of Spmm and Sddmm, with only the terms that `arg_indices` selects. It is an int32
// array with the shape of `call.b` and holds slots, or with that of `call.u` and holds entry
// indices. Both count from 1.
void MinMaxDenseGradient(const SpmmCall& call, const BatchedBuffer& arg_indices,
                         const ScheduledContext& context);
void MinMaxValuesGradient(const SddmmCall& call, const BatchedBuffer& arg_indices,
                          const ScheduledContext& context);

// `context.plan` is that of kSpmm or kMinMax, for the width of the first result and no operand
// rows.
void PassMessages(const MessageCall& call, const ScheduledContext& context);

// The same, with the plan of kSoftmax.
void EdgeSoftmax(const MessageCall& call, const ScheduledContext& context);

// The scratch buffer has GetSortScratchBytes bytes.
void Compress(const CompressCall& call, const LaunchContext& context);
void Transpose(const TransposeCall& call, const LaunchContext& context);

// The int32 words in the schedule of one batch element.
int64_t GetScheduleWordCount(int64_t row_count, int64_t capacity, int segment_length);
int64_t GetScratchBytes(const Plan& plan);
int64_t GetSortScratchBytes(int64_t batch_size, int64_t group_count, int64_t capacity,
                            int64_t index_bytes);

// Whether the driver finds code for the current device in this build, and if not, why.
cudaError_t ProbeKernelImage();

inline void ThrowIfFailed(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

}  // namespace jaxops::cuda
