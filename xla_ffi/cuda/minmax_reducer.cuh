// The Reducer of a maximum or a minimum. minmax.cu compiles the kernels that combine its long rows.
#pragma once

#include <cstdint>

#include "xla_ffi/common/reduction.h"
#include "xla_ffi/cuda/outputs.cuh"

namespace jaxops::cuda {

template <class T, int V>
struct MinMaxReducer {
  using State = AlignedVector<MinMaxState<AccumulatorType<T>>, V>;
  static constexpr int kRegisterLimit = 128;

  DenseOutput<T, V> out;
  BatchedPointer<int32_t> arg_indices;  // Null if they are not requested.
  Reduction reduction;

  MinMaxReducer(const SpmmCall& call, const BatchSlice& slice)
      : out(call, slice),
        arg_indices(slice.Select<int32_t>(call.arg_indices)),
        reduction(call.reduction) {}

  __device__ State Combine(State state, const State& other) const {
#pragma unroll
    for (int i = 0; i < V; ++i) state[i].Combine(other[i], reduction);
    return state;
  }

  __device__ void Store(const State& state, uint32_t row, uint32_t vector_index) const {
    SumVector<T, V> values;
    AlignedVector<int32_t, V> ordinals;
#pragma unroll
    for (int i = 0; i < V; ++i) values[i] = state[i].value, ordinals[i] = state[i].arg_index;
    out.Store(values, row, vector_index);
    if (arg_indices.data) out.layout.Store(arg_indices.Get(), row, vector_index, ordinals);
  }
};

}  // namespace jaxops::cuda
