// Combines the partial results of long rows, in an order that depends only on their count.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "xla_ffi/cuda/row_output.cuh"

namespace jaxops::cuda {

// Combines every `stride`th partial result of the row, from index `first` on.
template <class Reducer, class State = typename Reducer::State>
__device__ State CombinePartials(const RowOutput<Reducer>& output, const LongRow& row,
                                 uint32_t vector_index, uint32_t first, uint32_t stride) {
  constexpr int kUnroll = sizeof(State) <= kVectorBytes ? 4 : 2;
  State total = {};
#pragma unroll 1
  for (; first < row.partial_count; first += kUnroll * stride) {
    State states[kUnroll];
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const uint32_t index = first + u * stride;
      states[u] = {};
      if (index < row.partial_count) {
        states[u] = output.GetPartial(row.first_partial + index, vector_index);
      }
    }
#pragma unroll
    for (const State& state : states) total = output.reducer.Combine(total, state);
  }
  return total;
}

// A group of 2^log2_lane_count threads lies along the width. It takes a long row alone, and a hub
// together with the other groups of its block.
template <class Reducer>
__global__ JAXOPS_LAUNCH_BOUNDS(kMaxBlockSize, Reducer::kRegisterLimit) void CombineKernel(
    const __grid_constant__ RowOutput<Reducer> output, const __grid_constant__ Schedule schedule,
    int log2_lane_count, const __grid_constant__ FailureHandler failure) {
  using State = typename Reducer::State;
  __shared__ State states[kMaxBlockSize];
  const uint32_t long_row_count = schedule.header.Get()->long_row_count;
  const uint32_t hub_count = schedule.header.Get()->hub_count;
  if (failure.flag.IsRaised()) return failure.RecordAndPoison();

  const uint32_t lane_count = 1 << log2_lane_count;
  const uint32_t group = threadIdx.x >> log2_lane_count;
  const uint32_t group_count = kMaxBlockSize >> log2_lane_count;
  for (uint32_t first_vector = blockIdx.y * lane_count; first_vector < output.vector_count;
       first_vector += gridDim.y * lane_count) {
    const uint32_t vector_index = first_vector + (threadIdx.x & (lane_count - 1));
    const bool is_active = vector_index < output.vector_count;

    for (uint32_t index = blockIdx.x; index < hub_count; index += gridDim.x) {
      const LongRow hub = *schedule.GetHub(index);
      State state = {};
      if (is_active) state = CombinePartials(output, hub, vector_index, group, group_count);
      for (uint32_t half = kMaxBlockSize / 2; half >= lane_count; half /= 2) {
        if (threadIdx.x >= half && threadIdx.x < 2 * half) states[threadIdx.x] = state;
        __syncthreads();
        if (threadIdx.x < half) state = output.reducer.Combine(state, states[threadIdx.x + half]);
      }
      if (is_active && group == 0) output.reducer.Store(state, hub.row, vector_index);
      __syncthreads();
    }

    // From the last block, which is the least likely to have had a hub.
    for (uint32_t index = (gridDim.x - 1 - blockIdx.x) * group_count + group;
         is_active && index < long_row_count; index += gridDim.x * group_count) {
      const LongRow row = schedule.GetLongRows()[index];
      output.reducer.Store(CombinePartials(output, row, vector_index, 0, 1), row.row, vector_index);
    }
  }
}

template <class Reducer>
void LaunchCombine(cudaStream_t stream, const RowOutput<Reducer>& output, const Schedule& schedule,
                   int64_t slice_size, const FailureHandler& failure) {
  constexpr uint32_t kMaxLaneCount = 8;
  // About one wave. Many calls have no long row, and then the time is that of starting the blocks.
  constexpr int64_t kBlockBudget = std::min<int64_t>(512, kMaxGridSize);
  const uint32_t lane_count = std::bit_ceil(std::min(output.vector_count, kMaxLaneCount));
  const int64_t budget = CeilDiv(kBlockBudget, slice_size);
  const int64_t y = std::clamp<int64_t>(CeilDiv(output.vector_count, lane_count), 1, budget);
  const int64_t x = std::clamp<int64_t>(
      CeilDiv(schedule.bounds.full_segment_count, kMaxSerialPartialCount), 1, CeilDiv(budget, y));
  LaunchKernel(stream, {dim3(x, y, slice_size)}, CombineKernel<Reducer>, output, schedule,
               std::countr_zero(lane_count), failure);
}

}  // namespace jaxops::cuda
