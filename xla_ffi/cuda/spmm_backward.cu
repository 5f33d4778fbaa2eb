// Both gradients of A @ x in one pass over the transposed pattern. Each row of the cotangent is
// gathered once, for the product with A.T and for its dot product with the row of x.
#include "xla_ffi/cuda/spmm.cuh"

namespace jaxops::cuda {
namespace {

template <class T, int V>
struct SpmmBackwardOp : SpmmOp<T, V> {
  using Vector = AlignedVector<T, V>;
  static constexpr int kRegisterLimits[] = {56, 72};

  BatchedPointer<const T> x;
  SlotOutput<T> slot_output;

  __device__ Vector LoadRow(uint32_t row, uint32_t vector_index) const {
    return this->row_output.reducer.out.layout.Load(x.Get(), row, vector_index);
  }

  __device__ void AddDot(AccumulatorType<T>& sum, const Vector& row, const Term<T>&,
                         const Vector& operand) const {
    cuda::AddDot(sum, row, operand);
  }
};

}  // namespace

void SpmmBackward(const SpmmCall& spmm, const SddmmCall& sddmm, const ScheduledContext& context) {
  const Plan& plan = context.plan;
  const Scheduler scheduler(spmm, context, {spmm.out, spmm.out_dtype},
                            {sddmm.out, sddmm.out_dtype});
  const Workspace& workspace = scheduler.workspace();
  const BatchedBuffer cotangent = workspace.PrepareOperand(spmm.b, context);
  DispatchVectorsPerLane(plan, [&]<class T, int V, int N>() {
    if constexpr (RealFloating<T>) {
      ForEachSlice(spmm.batch, [&](const BatchSlice& slice) {
        const SpmmBackwardOp<T, V> op{{spmm, cotangent, slice, workspace, plan},
                                      slice.Select<const T>(sddmm.u),
                                      {slice, sddmm.out, sddmm.out_dtype, workspace}};
        scheduler.Run(slice, TraverseWide<N>(op, plan));
      });
    }
  });
}

}  // namespace jaxops::cuda
