// out[row] = the sum of values[slot] * b[column] over the row's entries.
#pragma once

#include "xla_ffi/cuda/outputs.cuh"
#include "xla_ffi/cuda/wide.cuh"

namespace jaxops::cuda {

template <class T, int V>
struct SpmmOp {
  using Element = T;
  using Payload = T;
  using Vector = AlignedVector<T, V>;
  static constexpr int kRegisterLimits[] = {48};

  SlotArray<T> values;
  GatheredMatrix<T, V> b;
  RowOutput<SumReducer<T, V>> row_output;

  // `operand` is `call.b` after Workspace::PrepareOperand.
  SpmmOp(const SpmmCall& call, const BatchedBuffer& operand, const BatchSlice& slice,
         const Workspace& workspace, const Plan& plan)
      : values{slice.Select<const T>(call.values)},
        b(slice, operand, call.width),
        row_output({call, slice}, workspace, plan) {}

  __device__ T LoadPayload(const auto& entry) const { return values.Load(entry); }

  __device__ Empty LoadRow(uint32_t, uint32_t) const { return {}; }

  __device__ Vector Gather(const auto&, const Term<T>& term, uint32_t vector_index) const {
    return b.Load(term.column, vector_index, term.is_active);
  }

  // Both factors are zero past the end of the segment.
  __device__ void Accumulate(SumVector<T, V>& sums, const Term<T>& term,
                             const Vector& operand) const {
    AddScaled(sums, term.payload, operand);
  }
};

}  // namespace jaxops::cuda
