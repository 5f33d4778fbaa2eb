// out[slot] = u[row] . v[column] for each entry.
#include "xla_ffi/cuda/narrow.cuh"
#include "xla_ffi/cuda/outputs.cuh"
#include "xla_ffi/cuda/wide.cuh"

namespace jaxops::cuda {
namespace {

template <class T, int V>
struct SddmmOp {
  using Element = T;
  using Payload = Empty;
  using Vector = AlignedVector<T, V>;
  static constexpr int kRegisterLimits[] = {48, 64};

  BatchedPointer<const T> u;
  RowLayout<V> layout;
  GatheredMatrix<T, V> v;
  SlotOutput<T> slot_output;

  __device__ Empty LoadPayload(const auto&) const { return {}; }

  __device__ Vector LoadRow(uint32_t row, uint32_t vector_index) const {
    return layout.Load(u.Get(), row, vector_index);
  }

  __device__ Vector Gather(const Vector&, const Term<Empty>& term, uint32_t vector_index) const {
    return v.Load(term.column, vector_index, term.is_active);
  }

  __device__ void AddDot(AccumulatorType<T>& sum, const Vector& row, const Term<Empty>&,
                         const Vector& operand) const {
    cuda::AddDot(sum, row, operand);
  }
};

}  // namespace

void Sddmm(const SddmmCall& call, const ScheduledContext& context) {
  const Plan& plan = context.plan;
  const Scheduler scheduler(call, context, {call.out, call.out_dtype});
  const Workspace& workspace = scheduler.workspace();
  const BatchedBuffer v = workspace.PrepareOperand(call.v, context);
  DispatchVectorsPerLane(plan, [&]<class T, int V, int N>() {
    ForEachSlice(call.batch, [&](const BatchSlice& slice) {
      const SddmmOp<T, V> op{slice.Select<const T>(call.u),
                             {uint32_t(call.width)},
                             {slice, v, call.width},
                             {slice, call.out, call.out_dtype, workspace}};
      if constexpr (V == 1) {
        if (plan.is_narrow) return scheduler.Run(slice, NarrowTraversal<SddmmOp<T, V>>{op});
      }
      scheduler.Run(slice, TraverseWide<N>(op, plan));
    });
  });
}

}  // namespace jaxops::cuda
