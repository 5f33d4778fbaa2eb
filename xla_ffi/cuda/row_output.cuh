// Stores the reduction of each segment: in the output for a whole row, or else as a partial result.
#pragma once

#include <cstdint>

#include "xla_ffi/cuda/workspace.cuh"

namespace jaxops::cuda {

// Holds the partial results of long rows, one vector at a time. A Reducer has:
//   State                                   zero-initialized for the reduction of no entries
//   kRegisterLimit                          of the kernel that combines
//   State Combine(State, State)
//   void Store(State, row, vector_index)    for a whole row
template <class Reducer>
struct RowOutput {
  using State = typename Reducer::State;

  Reducer reducer;
  BatchedPointer<std::byte> partials;
  uint32_t vector_count;

  RowOutput(const Reducer& row_reducer, const Workspace& workspace, const Plan& plan)
      : reducer(row_reducer), partials(workspace.partials), vector_count(plan.GetVectorCount()) {}

  __device__ State& GetPartial(uint32_t index, uint32_t vector_index) const {
    return reinterpret_cast<State*>(partials.Get())[uint64_t{index} * vector_count + vector_index];
  }

  __device__ void Store(const State& state, const Segment& segment, uint32_t vector_index) const {
    if (segment.partial_index < 0) return reducer.Store(state, segment.row, vector_index);
    GetPartial(segment.partial_index, vector_index) = state;
  }
};

// Defined in combine.cuh, so that the operations that share a Reducer compile its kernel once.
template <class Reducer>
void LaunchCombine(cudaStream_t stream, const RowOutput<Reducer>& output, const Schedule& schedule,
                   int64_t slice_size, const FailureHandler& failure);

}  // namespace jaxops::cuda
