// Results, which a half-precision operation writes either rounded or in float32.
#pragma once

#include <cstdint>

#include "xla_ffi/cuda/dense.cuh"
#include "xla_ffi/cuda/workspace.cuh"

namespace jaxops::cuda {

template <class T, int V>
using SumVector = AlignedVector<AccumulatorType<T>, V>;

template <class T, int V>
__device__ void AddScaled(SumVector<T, V>& sums, T factor, const AlignedVector<T, V>& terms) {
#pragma unroll
  for (int i = 0; i < V; ++i) sums[i] = sums[i] + ToAccumulator(factor) * ToAccumulator(terms[i]);
}

template <class T, int V>
__device__ void AddDot(AccumulatorType<T>& sum, const AlignedVector<T, V>& left,
                       const AlignedVector<T, V>& right) {
#pragma unroll
  for (int i = 0; i < V; ++i) sum = sum + ToAccumulator(left[i]) * ToAccumulator(right[i]);
}

// A result with a dense row for each row of the pattern.
template <class T, int V>
struct DenseOutput {
  BatchedPointer<void> data;
  RowLayout<V> layout;
  bool is_rounded;

  DenseOutput(const ProductCall& call, const BatchSlice& slice)
      : data(slice.Select<void>(call.out)),
        layout{uint32_t(call.width)},
        is_rounded(call.out_dtype == call.dtype) {}

  __device__ SumVector<T, V> Load(uint32_t row, uint32_t vector_index) const {
    if (sizeof(T) == 2 && is_rounded) {
      return layout.Load(static_cast<T*>(data.Get()), row, vector_index)
          .template Convert<AccumulatorType<T>>();
    }
    return layout.Load(static_cast<AccumulatorType<T>*>(data.Get()), row, vector_index);
  }

  __device__ void Store(const SumVector<T, V>& vector, uint32_t row, uint32_t vector_index) const {
    if (sizeof(T) == 2 && is_rounded) {
      return layout.Store(static_cast<T*>(data.Get()), row, vector_index,
                          vector.template Convert<T>());
    }
    layout.Store(static_cast<AccumulatorType<T>*>(data.Get()), row, vector_index, vector);
  }
};

// The Reducer for out = alpha * sum + beta * out, or out = sum without an alpha.
template <class T, int V>
struct SumReducer {
  using State = SumVector<T, V>;
  static constexpr int kRegisterLimit = sizeof(State) <= kVectorBytes ? 40 : 64;

  DenseOutput<T, V> out;
  BatchedPointer<const AccumulatorType<T>> alpha, beta;

  SumReducer(const SpmmCall& call, const BatchSlice& slice)
      : out(call, slice),
        alpha(slice.Select<const AccumulatorType<T>>(call.alpha)),
        beta(slice.Select<const AccumulatorType<T>>(call.beta)) {}

  __device__ State Combine(State sums, const State& other) const {
#pragma unroll
    for (int i = 0; i < V; ++i) sums[i] = sums[i] + other[i];
    return sums;
  }

  __device__ void Store(State sums, uint32_t row, uint32_t vector_index) const {
    if (alpha.data) {
      sums = ScaleAll(*alpha.Get(), sums);
      if (!IsZero(*beta.Get())) {
        sums = Combine(sums, ScaleAll(*beta.Get(), out.Load(row, vector_index)));
      }
    }
    out.Store(sums, row, vector_index);
  }

 private:
  __device__ static State ScaleAll(AccumulatorType<T> factor, State vector) {
#pragma unroll
    for (int i = 0; i < V; ++i) vector[i] = ScaleValue(factor, vector[i]);
    return vector;
  }
};

// A result with an element for each slot.
template <class T>
struct SlotOutput {
  BatchedPointer<void> data;
  bool is_rounded;
  BatchedPointer<std::byte> carries;

  SlotOutput(const BatchSlice& slice, const BatchedBuffer& out, DType out_dtype,
             const Workspace& workspace)
      : data(slice.Select<void>(out)),
        is_rounded(GetByteWidth(out_dtype) == sizeof(T)),
        carries(workspace.dot_carries) {}

  __device__ AccumulatorType<T>& GetCarry(uint64_t entry_index) const {
    return reinterpret_cast<AccumulatorType<T>*>(carries.Get())[entry_index];
  }

  __device__ void Store(uint64_t slot, AccumulatorType<T> value) const {
    if (sizeof(T) == 2 && is_rounded) {
      static_cast<T*>(data.Get())[slot] = static_cast<T>(value);
    } else {
      static_cast<AccumulatorType<T>*>(data.Get())[slot] = value;
    }
  }
};

}  // namespace jaxops::cuda
