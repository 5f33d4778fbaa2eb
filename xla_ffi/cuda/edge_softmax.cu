// The softmax of an edge array, in the two passes of softmax.cu. A lane takes one feature at a
// time.
#include <type_traits>

#include "xla_ffi/cuda/combine.cuh"
#include "xla_ffi/cuda/message_traversal.cuh"
#include "xla_ffi/cuda/online_softmax.cuh"

namespace jaxops::cuda {
namespace {

template <class T>
struct FeatureTotalReducer {
  using State = typename OnlineSoftmax<T>::Total;
  static constexpr int kRegisterLimit = 64;

  BatchedPointer<std::byte> row_totals;
  uint32_t width;

  __device__ State& GetTotal(uint32_t row, uint32_t feature) const {
    return reinterpret_cast<State*>(row_totals.Get())[uint64_t{row} * width + feature];
  }

  __device__ State Combine(State a, State b) const { return OnlineSoftmax<T>::Combine(a, b); }

  __device__ void Store(State total, uint32_t row, uint32_t feature) const {
    GetTotal(row, feature) = total;
  }
};

template <class T>
struct EdgeSoftmaxOp {
  using Formula = OnlineSoftmax<T>;
  using Total = typename Formula::Total;
  static constexpr KernelPolicy kPolicy = {96, false};

  BatchedPointer<const T> scores;
  BatchedPointer<T> out;
  RowOutput<FeatureTotalReducer<T>> row_output;
  bool is_second_pass;

  __device__ void Process(auto& subwarp) const {
    const Segment& segment = subwarp.segment;
    const bool is_long_row = segment.partial_index >= 0;
    if (!subwarp.is_active || (is_second_pass && !is_long_row)) return;
    CheckSegment(subwarp);
    ForEachOutput(subwarp, row_output.reducer.width, [&](uint32_t feature) {
      Total total = {};
      if (is_second_pass) {
        total = row_output.reducer.GetTotal(segment.row, feature);
      } else {
        ForEachScore(subwarp, feature, [&](uint64_t, T score) {
          total = Formula::Combine(total, Formula::ToTotal(score));
        });
        if (is_long_row) return row_output.Store(total, segment, feature);
      }
      ForEachScore(subwarp, feature, [&](uint64_t offset, T score) {
        out.Get()[offset] = Formula::Map(score, total);
      });
    });
  }

  // Calls consume(offset, score) for each valid entry of the segment.
  __device__ void ForEachScore(auto& subwarp, uint32_t feature, const auto& consume) const {
    constexpr int kCount = 4;
    ForEachEntryGroup<kCount>(subwarp, [&](const auto& entries, int) {
      const auto get_offset = [&](int u) {
        return entries[u].slot * row_output.reducer.width + feature;
      };
      T loaded[kCount];
#pragma unroll
      for (int u = 0; u < kCount; ++u) {
        loaded[u] = LoadReadOnly(scores.Get() + get_offset(u), entries[u].is_active);
      }
#pragma unroll
      for (int u = 0; u < kCount; ++u) {
        if (entries[u].is_active) consume(get_offset(u), loaded[u]);
      }
    });
  }
};

}  // namespace

void EdgeSoftmax(const MessageCall& call, const ScheduledContext& unadjusted_context) {
  const MessageProduct& product = call.products.by_slot;
  const ScheduledContext context = AdjustPlan(unadjusted_context, product, 1);
  const Scheduler scheduler(call, context, {product.out.buffer, product.dtype});
  const Workspace& workspace = scheduler.workspace();
  DispatchDType(product.dtype, [&]<class T>() {
    if constexpr (std::is_floating_point_v<T>) {
      ForEachSlice(call.batch, [&](const BatchSlice& slice) {
        ClearEdgePadding(call, context, slice, workspace.flag);
        const FeatureTotalReducer<T> totals{workspace.row_totals, uint32_t(product.out.width)};
        EdgeSoftmaxOp<T> op{slice.Select<const T>(product.left.buffer),
                            slice.Select<T>(product.out.buffer),
                            {totals, workspace, context.plan},
                            false};
        scheduler.Run(slice, op, false);
        // The second pass leaves no partial results to combine.
        op.is_second_pass = true;
        op.row_output.vector_count = 0;
        scheduler.Run(slice, op);
      });
    }
  });
}

}  // namespace jaxops::cuda
