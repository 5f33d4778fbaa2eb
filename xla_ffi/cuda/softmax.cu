// The softmax over each row's entries, and its derivative. Both reduce a row to a total, and then
// map each entry with it. The first pass does both for whole rows, whose entries are then still in
// L1. A second pass maps the long rows, once their totals are combined.
#include "xla_ffi/cuda/combine.cuh"
#include "xla_ffi/cuda/narrow.cuh"
#include "xla_ffi/cuda/online_softmax.cuh"
#include "xla_ffi/cuda/outputs.cuh"
#include "xla_ffi/cuda/warp.cuh"

namespace jaxops::cuda {
namespace {

template <class T>
struct SoftmaxFormula : OnlineSoftmax<T> {
  using Element = T;

  SlotArray<T> values;

  __device__ T Load(const auto& entry) const { return values.Load(entry); }
};

// The derivative along `tangents`, at the point whose softmax is `weights`.
template <class T>
struct TangentFormula {
  using Element = T;
  using Total = T;
  struct Operands {
    T weight, tangent;
  };

  SlotArray<T> weights, tangents;

  __device__ Operands Load(const auto& entry) const {
    return {weights.Load(entry), tangents.Load(entry)};
  }

  __device__ static T ToTotal(Operands operands) { return operands.weight * operands.tangent; }

  __device__ static T Combine(T a, T b) { return a + b; }

  __device__ static T Map(Operands operands, T total) {
    return operands.weight * (operands.tangent - total);
  }
};

template <class Formula>
struct TotalReducer {
  using State = typename Formula::Total;
  static constexpr int kRegisterLimit = 48;

  BatchedPointer<std::byte> row_totals;

  __device__ State& GetTotal(uint32_t row) const {
    return reinterpret_cast<State*>(row_totals.Get())[row];
  }

  __device__ State Combine(State a, State b) const { return Formula::Combine(a, b); }

  __device__ void Store(State total, uint32_t row, uint32_t) const { GetTotal(row) = total; }
};

template <class Formula>
struct RowMapper {
  using Element = typename Formula::Element;
  using Total = typename Formula::Total;

  static constexpr KernelPolicy kPolicy = {kNarrowPolicy<Element>.register_limit + 16, true};

  Formula formula;
  SlotOutput<Element> out;

  __device__ void ForEachOperand(auto& subwarp, const auto& consume) const {
    ForEachEntry(
        subwarp, [&](const auto& entry, const auto&) { return formula.Load(entry); }, consume);
  }

  __device__ void MapSegment(auto& subwarp, Total total) const {
    ForEachOperand(subwarp, [&](const auto& entry, const auto&, const auto& operands) {
      out.Store(entry.slot, Formula::Map(operands, total));
    });
  }
};

template <class Formula>
struct WholeRowsOp : RowMapper<Formula> {
  using Total = typename Formula::Total;

  SlotOutput<typename Formula::Element> slot_output;
  RowOutput<TotalReducer<Formula>> row_output;

  __device__ void Process(auto& subwarp) const {
    Total total = {};
    this->ForEachOperand(subwarp, [&](const auto&, const auto&, const auto& operands) {
      total = Formula::Combine(total, Formula::ToTotal(operands));
    });
    total = AllReduce(total, subwarp.traversal.lane_count,
                      [](Total a, Total b) { return Formula::Combine(a, b); });
    if (subwarp.segment.partial_index < 0) return this->MapSegment(subwarp, total);
    if (subwarp.is_active && subwarp.lane == 0) row_output.Store(total, subwarp.segment, 0);
  }
};

template <class Formula>
struct LongRowsOp : RowMapper<Formula> {
  TotalReducer<Formula> totals;

  __device__ void Process(auto& subwarp) const {
    if (!subwarp.is_active || subwarp.segment.partial_index < 0) return;
    this->MapSegment(subwarp, totals.GetTotal(subwarp.segment.row));
  }
};

}  // namespace

void Softmax(const SoftmaxCall& call, const ScheduledContext& context) {
  const Scheduler scheduler(call, context, {call.out, call.dtype});
  const Workspace& workspace = scheduler.workspace();
  const auto run_passes = [&]<class Formula>(const BatchSlice& slice, const Formula& formula) {
    const RowMapper<Formula> mapper{formula, {slice, call.out, call.dtype, workspace}};
    const TotalReducer<Formula> totals{workspace.row_totals};
    const WholeRowsOp<Formula> first{mapper, mapper.out, {totals, workspace, context.plan}};
    scheduler.Run(slice, first, false);
    scheduler.Run(slice, LongRowsOp<Formula>{mapper, totals});
  };
  DispatchDType(call.dtype, [&]<class T>() {
    if constexpr (std::is_floating_point_v<T>) {
      ForEachSlice(call.batch, [&](const BatchSlice& slice) {
        const SlotArray<T> values{slice.Select<const T>(call.values)};
        if (!call.tangents.data) return run_passes(slice, SoftmaxFormula<T>{{}, values});
        run_passes(slice, TangentFormula<T>{values, {slice.Select<const T>(call.tangents)}});
      });
    }
  });
}

}  // namespace jaxops::cuda
