// out[row] = the maximum or minimum of values[slot] * b[column], and its arg index.
#include "xla_ffi/cuda/combine.cuh"
#include "xla_ffi/cuda/minmax_reducer.cuh"
#include "xla_ffi/cuda/narrow.cuh"
#include "xla_ffi/cuda/wide.cuh"

namespace jaxops::cuda {
namespace {

template <class T, int V>
struct MinMaxOp {
  using Element = T;
  using Payload = T;
  using Vector = AlignedVector<T, V>;
  static constexpr int kRegisterLimits[] = {64};
  using State = typename MinMaxReducer<T, V>::State;

  SlotArray<T> values;
  GatheredMatrix<T, V> b;
  RowOutput<MinMaxReducer<T, V>> row_output;

  __device__ T LoadPayload(const auto& entry) const { return values.Load(entry); }

  __device__ Empty LoadRow(uint32_t, uint32_t) const { return {}; }

  __device__ Vector Gather(Empty, const Term<T>& term, uint32_t vector_index) const {
    return b.Load(term.column, vector_index, term.is_active);
  }

  __device__ void Accumulate(State& state, const Term<T>& term, const Vector& operand) const {
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const MinMaxState<AccumulatorType<T>> next{
          ToAccumulator(term.payload) * ToAccumulator(operand[i]), int32_t(term.ordinal)};
      if (term.is_active) state[i].Append(next, row_output.reducer.reduction);
    }
  }
};

}  // namespace

void SpmmMinMax(const SpmmCall& call, const ScheduledContext& context) {
  const Plan& plan = context.plan;
  const Scheduler scheduler(call, context, {call.out, call.out_dtype},
                            {call.arg_indices, DType::kS32});
  const BatchedBuffer b = scheduler.workspace().PrepareOperand(call.b, context);
  DispatchVector(plan, [&]<class T, int V>() {
    if constexpr (Ordered<T>) {
      ForEachSlice(call.batch, [&](const BatchSlice& slice) {
        const MinMaxOp<T, V> op{{slice.Select<const T>(call.values)},
                                {slice, b, call.width},
                                {{call, slice}, scheduler.workspace(), plan}};
        if constexpr (V == 1) {
          if (plan.is_narrow) return scheduler.Run(slice, NarrowTraversal<MinMaxOp<T, V>>{op});
        }
        scheduler.Run(slice, TraverseWide(op, plan));
      });
    }
  });
}

// For messages.cu.
#define JAXOPS_INSTANTIATE(T, V)                                                   \
  template void LaunchCombine(cudaStream_t, const RowOutput<MinMaxReducer<T, V>>&, \
                              const Schedule&, int64_t, const FailureHandler&)

JAXOPS_INSTANTIATE(float, 1);
JAXOPS_INSTANTIATE(float, 4);
JAXOPS_INSTANTIATE(__half, 1);
JAXOPS_INSTANTIATE(__half, 8);
JAXOPS_INSTANTIATE(__nv_bfloat16, 1);
JAXOPS_INSTANTIATE(__nv_bfloat16, 8);
JAXOPS_INSTANTIATE(double, 1);
JAXOPS_INSTANTIATE(double, 2);

}  // namespace jaxops::cuda
