// What happens after a scheduled kernel has skipped an invalid index. That kernel only raises a
// flag. The next kernel finds the index and records it, and the call's last poisons the results.
#pragma once

#include <cstdint>

#include "xla_ffi/cuda/checks.cuh"
#include "xla_ffi/cuda/pattern.cuh"

namespace jaxops::cuda {

// Is in scratch memory and never initialized, since that would take one more launch per call. The
// flag is raised only while it holds the process's random token, which other data equals with a
// probability of 2^-64. Every call that raises it also clears it.
struct alignas(16) FailureState {
  uint64_t token;
  int32_t is_recorded;
  uint32_t finished_block_count;
};

struct FailureFlag {
  FailureState* state;
  uint64_t token;

  __device__ void Raise() const { *state = {token, 0, 0}; }
  __device__ bool IsRaised() const { return state->token == token; }
};

// The grid's z axis is the slice of the batch that has just run.
struct FailureHandler {
  FailureFlag flag;
  Recorder recorder;
  BatchedPointer<const void> indptr;
  int64_t row_count;
  Pattern pattern;
  bool is_last_kernel;
  PoisonTarget results[4];

  // Every thread of the grid must call this if the flag is raised.
  __device__ void RecordAndPoison() const {
    RecordViolation();
    if (!is_last_kernel) return;
    for (const PoisonTarget& result : results) result.Fill();
    // Every thread must have read the flag before it is cleared.
    __syncthreads();
    if (threadIdx.x != 0) return;
    if (atomicAdd(&flag.state->finished_block_count, 1) == gridDim.x * gridDim.y * gridDim.z - 1) {
      flag.state->token = 0;
    }
  }

 private:
  __device__ void RecordViolation() const {
    const int64_t capacity = pattern.capacity;
    const Indices row_starts{indptr.Get(), pattern.is_int64};
    const Indices indices{pattern.indices.Get(), pattern.is_int64};
    const Indices value_indices{pattern.value_indices.Get(), pattern.is_int64};
    ForEachInPlane(max(row_count + 1, capacity), [&](int64_t index) {
      IndexCheck check = CheckIndptr(row_starts, min(index, row_count), capacity);
      if (check.IsSatisfied() && index < min(row_starts[row_count], capacity)) {
        check = CheckIndex(IndexArray::kIndices, indices, index, pattern.column_count);
      }
      if (check.IsSatisfied() && pattern.has_value_indices && index < capacity) {
        check = CheckIndex(IndexArray::kValueIndices, value_indices, index, capacity);
      }
      IndexChecker{&flag.state->is_recorded, recorder}.Require(check);
    });
  }
};

// Ends a pass that has no long rows to combine.
void LaunchFailureCheck(cudaStream_t stream, int64_t slice_size, const FailureHandler& failure);

}  // namespace jaxops::cuda
