#include "xla_ffi/cuda/spmm.cuh"

namespace jaxops::cuda {

void Spmm(const SpmmCall& call, const ScheduledContext& context) {
  const Plan& plan = context.plan;
  const Scheduler scheduler(call, context, {call.out, call.out_dtype});
  const BatchedBuffer b = scheduler.workspace().PrepareOperand(call.b, context);
  DispatchVector(plan, [&]<class T, int V>() {
    ForEachSlice(call.batch, [&](const BatchSlice& slice) {
      scheduler.Run(slice,
                    TraverseWide(SpmmOp<T, V>(call, b, slice, scheduler.workspace(), plan), plan));
    });
  });
}

}  // namespace jaxops::cuda
