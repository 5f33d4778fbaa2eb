// The gradients of a max or a min. They are those of a sum, with only the terms that gave the
// result, so they gather where the reference scatters and their order of summation is fixed.
#include "xla_ffi/cuda/outputs.cuh"
#include "xla_ffi/cuda/wide.cuh"

namespace jaxops::cuda {
namespace {

template <class T, int V>
struct MaskedCotangent {
  AlignedVector<T, V> values;
  AlignedVector<int32_t, V> arg_indices;
};

// By column: the sum of values[slot] * cotangent[row] where arg_indices[row] selects the slot.
template <class T, int V>
struct DenseGradientOp {
  using Element = T;
  using Vector = AlignedVector<T, V>;
  static constexpr int kRegisterLimits[] = {80};
  struct Payload {
    T value;
    int32_t slot_ordinal;
  };

  SlotArray<T> values;
  GatheredMatrix<T, V> cotangent;
  GatheredMatrix<int32_t, V> arg_indices;
  RowOutput<SumReducer<T, V>> row_output;

  __device__ Payload LoadPayload(const auto& entry) const {
    return {values.Load(entry), int32_t(entry.slot + 1)};
  }

  __device__ Empty LoadRow(uint32_t, uint32_t) const { return {}; }

  __device__ MaskedCotangent<T, V> Gather(Empty, const Term<Payload>& term,
                                          uint32_t vector_index) const {
    return {cotangent.Load(term.column, vector_index, term.is_active),
            arg_indices.Load(term.column, vector_index, term.is_active)};
  }

  __device__ void Accumulate(SumVector<T, V>& sums, const Term<Payload>& term,
                             const MaskedCotangent<T, V>& operand) const {
#pragma unroll
    for (int i = 0; i < V; ++i) {
      if (operand.arg_indices[i] == term.payload.slot_ordinal) {
        sums[i] += term.payload.value * operand.values[i];
      }
    }
  }
};

// By row: cotangent[row] . b[column] over the elements where arg_indices[row] selects the entry.
// Only those vectors of b are read.
template <class T, int V>
struct ValuesGradientOp {
  using Element = T;
  using Vector = AlignedVector<T, V>;
  static constexpr int kRegisterLimits[] = {80};
  using Payload = Empty;
  using Row = MaskedCotangent<T, V>;

  BatchedPointer<const T> cotangent;
  BatchedPointer<const int32_t> arg_indices;
  RowLayout<V> layout;
  GatheredMatrix<T, V> b;
  SlotOutput<T> slot_output;

  __device__ Empty LoadPayload(const auto&) const { return {}; }

  __device__ Row LoadRow(uint32_t row, uint32_t vector_index) const {
    return {layout.Load(cotangent.Get(), row, vector_index),
            layout.Load(arg_indices.Get(), row, vector_index)};
  }

  __device__ AlignedVector<T, V> Gather(const Row& row, const Term<Empty>& term,
                                        uint32_t vector_index) const {
    bool is_selected = false;
#pragma unroll
    for (int i = 0; i < V; ++i) is_selected |= row.arg_indices[i] == int32_t(term.ordinal);
    return b.Load(term.column, vector_index, term.is_active && is_selected);
  }

  __device__ void AddDot(T& sum, const Row& row, const Term<Empty>& term,
                         const AlignedVector<T, V>& operand) const {
#pragma unroll
    for (int i = 0; i < V; ++i) {
      if (row.arg_indices[i] == int32_t(term.ordinal)) sum += row.values[i] * operand[i];
    }
  }
};

// A forward pass that met an invalid index has made every element of `arg_indices` negative. That
// index may lie in the other compressed index, which this pass does not read.
template <class Traversal>
struct PoisonPropagator : Traversal {
  BatchedPointer<const int32_t> first_arg_index;
  bool has_arg_indices;

  __device__ void Process(auto& subwarp) const {
    subwarp.has_invalid_index |= LoadReadOnly(first_arg_index.Get(), has_arg_indices) < 0;
    Traversal::Process(subwarp);
  }
};

// Runs make_op.operator()<T, V>(slice, workspace) on each slice of the batch.
template <class MakeOp>
void RunGradient(const ProductCall& call, const BatchedBuffer& arg_indices,
                 const ScheduledContext& context, const MakeOp& make_op) {
  const Scheduler scheduler(call, context, {call.out, call.out_dtype});
  DispatchVector(context.plan, [&]<class T, int V>() {
    if constexpr (std::is_floating_point_v<T>) {
      ForEachSlice(call.batch, [&](const BatchSlice& slice) {
        const auto op = make_op.template operator()<T, V>(slice, scheduler.workspace());
        const auto traversal = TraverseWide(op, context.plan);
        scheduler.Run(slice, PoisonPropagator<std::remove_const_t<decltype(traversal)>>{
                                 traversal, slice.Select<const int32_t>(arg_indices),
                                 arg_indices.array_bytes > 0});
      });
    }
  });
}

}  // namespace

void MinMaxDenseGradient(const SpmmCall& call, const BatchedBuffer& arg_indices,
                         const ScheduledContext& context) {
  RunGradient(call, arg_indices, context,
              [&]<class T, int V>(const BatchSlice& slice, const Workspace& workspace) {
                return DenseGradientOp<T, V>{{slice.Select<const T>(call.values)},
                                             {slice, call.b, call.width},
                                             {slice, arg_indices, call.width},
                                             {{call, slice}, workspace, context.plan}};
              });
}

void MinMaxValuesGradient(const SddmmCall& call, const BatchedBuffer& arg_indices,
                          const ScheduledContext& context) {
  RunGradient(call, arg_indices, context,
              [&]<class T, int V>(const BatchSlice& slice, const Workspace& workspace) {
                return ValuesGradientOp<T, V>{slice.Select<const T>(call.u),
                                              slice.Select<const int32_t>(arg_indices),
                                              {uint32_t(call.width)},
                                              {slice, call.v, call.width},
                                              {slice, call.out, call.out_dtype, workspace}};
              });
}

}  // namespace jaxops::cuda
