// The three passes of fused attention. Each lane holds one vector of one head.
#include <cfloat>
#include <type_traits>

#include "xla_ffi/cuda/combine.cuh"
#include "xla_ffi/cuda/heads.cuh"

namespace jaxops::cuda {
namespace {

constexpr int kUnroll = 2;

template <class T>
using HeadVector = typename HeadArray<T>::Vector;

template <class T>
__device__ void AddScaledVector(HeadVector<T>& sums, T factor, const HeadVector<T>& terms) {
#pragma unroll
  for (int i = 0; i < HeadArray<T>::V; ++i) sums[i] += factor * terms[i];
}

template <class T>
__device__ HeadVector<T> ScaleVector(T factor, HeadVector<T> vector) {
#pragma unroll
  for (int i = 0; i < HeadArray<T>::V; ++i) vector[i] *= factor;
  return vector;
}

template <class T>
struct SoftmaxReducer {
  // The sums of exp(score - maximum) with and without the values. Where `sum` is 0, `maximum` has
  // no meaning.
  struct State {
    HeadVector<T> weighted_sums;
    T maximum, sum;
  };
  static constexpr int kRegisterLimit = sizeof(T) == 4 ? 64 : 80;

  HeadOperands<T> operands;

  __device__ State Combine(const State& a, const State& b) const {
    if (a.sum == 0) return b;
    if (b.sum == 0) return a;
    const T maximum = a.maximum > b.maximum ? a.maximum : b.maximum;
    const T a_factor = exp(a.maximum - maximum), b_factor = exp(b.maximum - maximum);
    State total{ScaleVector(a_factor, a.weighted_sums), maximum,
                a_factor * a.sum + b_factor * b.sum};
    AddScaledVector(total.weighted_sums, b_factor, b.weighted_sums);
    return total;
  }

  __device__ void Store(const State& state, uint32_t row, uint32_t vector_index) const {
    const HeadPosition position = operands.GetPosition(vector_index);
    const T reciprocal = 1 / (state.sum == 0 ? 1 : state.sum);
    const AttentionArrays<BatchedPointer<T>>& arrays = operands.arrays;
    operands.GetValueArray(arrays.out)
        .Store(row, position, ScaleVector(reciprocal, state.weighted_sums));
    if (!arrays.statistics.data || position.vector_index != 0) return;
    *operands.GetHeadElement(arrays.statistics, row, position, 2, 0) = state.maximum;
    *operands.GetHeadElement(arrays.statistics, row, position, 2, 1) = reciprocal;
  }
};

template <class T>
struct ForwardOp {
  static constexpr KernelPolicy kPolicy = {sizeof(T) == 4 ? 96 : 128, false};

  RowOutput<SoftmaxReducer<T>> row_output;

  __device__ void Process(auto& subwarp) const {
    const HeadOperands<T>& operands = row_output.reducer.operands;
    const HeadPosition position = operands.GetLanePosition(subwarp);
    const Scorer<T> scorer(operands, position, subwarp.segment.row, false);
    const HeadArray<T> values = operands.GetValueArray(operands.arrays.values);
    // With a finite maximum, the exponentials of a row of -inf are 0 and not NaN.
    typename SoftmaxReducer<T>::State state{{}, T(sizeof(T) == 4 ? -FLT_MAX : -DBL_MAX), 0};

    ForEachHeadEntry<kUnroll>(subwarp, position, [&](const auto& entries) {
      HeadVector<T> keys[kUnroll], messages[kUnroll];
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        keys[u] = scorer.neighbors.Load(entries[u].neighbor, position, entries[u].is_active);
        messages[u] = values.Load(entries[u].neighbor, position, entries[u].is_active);
      }
      T scores[kUnroll];
      const T previous_maximum = state.maximum;
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        scores[u] = scorer.ComputeScore(entries[u], keys[u]);
        if (scores[u] > state.maximum) state.maximum = scores[u];
      }
      const T carry = exp(previous_maximum - state.maximum);
      state.weighted_sums = ScaleVector(carry, state.weighted_sums);
      state.sum *= carry;
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        const T exponential = exp(scores[u] - state.maximum);
        state.sum += exponential;
        AddScaledVector(state.weighted_sums,
                        exponential * operands.LoadDropoutScale(entries[u], position), messages[u]);
      }
    });
    if (position.is_active) {
      row_output.Store(state, subwarp.segment,
                       position.head * operands.head_vector_count + position.vector_index);
    }
  }
};

template <class T>
struct GradientReducer {
  struct State {
    HeadVector<T> node_sums;  // Without the factor `weights`.
    HeadVector<T> value_sums;
  };
  static constexpr int kRegisterLimit = sizeof(T) == 4 ? 64 : 80;

  HeadOperands<T> operands;

  __device__ State Combine(State a, const State& b) const {
    AddScaledVector(a.node_sums, T{1}, b.node_sums);
    AddScaledVector(a.value_sums, T{1}, b.value_sums);
    return a;
  }

  __device__ void Store(State state, uint32_t node, uint32_t vector_index) const {
    const HeadPosition position = operands.GetPosition(vector_index);
    const AttentionArrays<BatchedPointer<T>>& arrays = operands.arrays;
    // With `weight_terms`, ApplyWeightsKernel multiplies the sums after it has read them.
    if (!arrays.weight_terms.data) {
      const HeadVector<T> weights = operands.LoadWeights(position);
#pragma unroll
      for (int i = 0; i < HeadArray<T>::V; ++i) state.node_sums[i] *= weights[i];
    }
    operands.GetScoreArray(arrays.node_cotangent).Store(node, position, state.node_sums);
    if (operands.config.pass != AttentionPass::kColumnGradients) return;
    operands.GetValueArray(arrays.values_cotangent).Store(node, position, state.value_sums);
  }
};

template <class T, bool kIsByColumn>
struct GradientOp {
  static constexpr KernelPolicy kPolicy = {sizeof(T) == 4 ? 128 : 160, false};

  RowOutput<GradientReducer<T>> row_output;

  __device__ void Process(auto& subwarp) const {
    const HeadOperands<T>& operands = row_output.reducer.operands;
    const AttentionArrays<BatchedPointer<T>>& arrays = operands.arrays;
    const HeadPosition position = operands.GetLanePosition(subwarp);
    const uint32_t node = subwarp.segment.row;
    const Scorer<T> scorer(operands, position, node, kIsByColumn);
    // The two factors of cotangent[row] . values[col].
    const HeadArray<T> nodes =
        operands.GetValueArray(kIsByColumn ? arrays.values : arrays.cotangent);
    const HeadArray<T> neighbors =
        operands.GetValueArray(kIsByColumn ? arrays.cotangent : arrays.values);
    const NodeVector<T> own{node, nodes.Load(node, position)};

    RowTotals row_totals = {};
    if constexpr (!kIsByColumn) {
      const HeadArray<T> out = operands.GetValueArray(arrays.out);
      row_totals = LoadRowTotals(node, position, position.is_active);
      row_totals.delta =
          own.ComputeHeadDot(operands, position, nodes, out, node, true, out.Load(node, position));
      // Each segment of a long row stores the same bits.
      if (position.is_active && position.vector_index == 0) {
        *operands.GetHeadElement(arrays.deltas, node, position) = row_totals.delta;
      }
    }

    typename GradientReducer<T>::State state = {};
    ForEachHeadEntry<kUnroll>(subwarp, position, [&](const auto& entries) {
      HeadVector<T> score_vectors[kUnroll], value_vectors[kUnroll];
      RowTotals totals[kUnroll];
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        const auto& entry = entries[u];
        score_vectors[u] = scorer.neighbors.Load(entry.neighbor, position, entry.is_active);
        value_vectors[u] = neighbors.Load(entry.neighbor, position, entry.is_active);
        totals[u] =
            kIsByColumn ? LoadRowTotals(entry.neighbor, position, entry.is_active) : row_totals;
      }
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        const auto& entry = entries[u];
        const T dropout_scale = operands.LoadDropoutScale(entry, position);
        const T score = scorer.ComputeScore(entry, score_vectors[u]);
        const T dot = own.ComputeHeadDot(operands, position, nodes, neighbors, entry.neighbor,
                                         entry.is_active, value_vectors[u]);
        if (!entry.is_active) continue;
        const T probability = exp(score - totals[u].maximum) * totals[u].reciprocal;
        const T score_cotangent = probability * (dot * dropout_scale - totals[u].delta);
        AddScoreCotangent(state.node_sums, scorer, score_cotangent, score_vectors[u]);
        if constexpr (kIsByColumn) {
          AddScaledVector(state.value_sums, probability * dropout_scale, value_vectors[u]);
        } else if (position.vector_index == 0) {
          StoreEdgeElement(arrays.bias_cotangent, entry.slot, position, score_cotangent);
          StoreEdgeElement(arrays.dropout_cotangent, entry.slot, position, probability * dot);
        }
      }
    });
    if (position.is_active) {
      row_output.Store(state, subwarp.segment,
                       position.head * operands.head_vector_count + position.vector_index);
    }
  }

 private:
  struct RowTotals {
    T maximum, reciprocal, delta;
  };

  // Only the pass by column reads `delta`.
  __device__ RowTotals LoadRowTotals(uint32_t row, HeadPosition position, bool is_active) const {
    const HeadOperands<T>& operands = row_output.reducer.operands;
    const AttentionArrays<BatchedPointer<T>>& arrays = operands.arrays;
    return {
        LoadReadOnly(operands.GetHeadElement(arrays.statistics, row, position, 2, 0), is_active),
        LoadReadOnly(operands.GetHeadElement(arrays.statistics, row, position, 2, 1), is_active),
        LoadReadOnly(operands.GetHeadElement(arrays.deltas, row, position),
                     kIsByColumn && is_active)};
  }

  __device__ static void AddScoreCotangent(HeadVector<T>& sums, const Scorer<T>& scorer,
                                           T score_cotangent, HeadVector<T> factors) {
    // A removed entry's operand may be infinite.
    if (score_cotangent == 0) return;
    if (scorer.operands.IsAdditive()) {
#pragma unroll
      for (int i = 0; i < HeadArray<T>::V; ++i) {
        factors[i] = scorer.GetSlope(scorer.own.elements[i] + factors[i]);
      }
    }
    AddScaledVector(sums, score_cotangent, factors);
  }

  __device__ void StoreEdgeElement(BatchedPointer<T> array, uint64_t slot, HeadPosition position,
                                   T element) const {
    if (array.data) *row_output.reducer.operands.GetHeadElement(array, slot, position) = element;
  }
};

// Lets the scheduler clear the cotangents of the padding.
template <class T>
struct EdgeCotangents {
  BatchedPointer<T> bias, dropout_scale;
  int64_t head_count;

  __device__ void Store(uint64_t slot, T element) const {
#pragma unroll 1
    for (uint64_t i = slot * head_count; i < (slot + 1) * head_count; ++i) {
      if (bias.data) bias.Get()[i] = element;
      if (dropout_scale.data) dropout_scale.Get()[i] = element;
    }
  }
};

template <class T>
struct RowGradientOp : GradientOp<T, false> {
  EdgeCotangents<T> slot_output;
};

// Multiplies `node_cotangent` by `weights`. A score is homogeneous in u and v, so before that its
// product with the node's operand is the node's term of the cotangent of `weights`. Partial sum p
// takes the nodes that equal p modulo `partial_count`.
template <class T>
__global__ void ApplyWeightsKernel(const __grid_constant__ HeadOperands<T> operands,
                                   int64_t node_count, BatchedPointer<T> partials,
                                   int64_t partial_count) {
  const auto& [config, arrays, head_vector_count] = operands;
  const int64_t size = config.head_count * config.width;
  const int64_t repeat_count = operands.IsAdditive() ? 1 : config.width;
  const T* const __restrict__ own =
      (config.pass == AttentionPass::kRowGradients ? arrays.u : arrays.v).Get();
  const T* const weights = arrays.weights.Get();
  T* const __restrict__ cotangents = arrays.node_cotangent.Get();
  ForEachInPlane(partial_count * size, [&](int64_t first) {
    const T weight = weights[first % size / repeat_count];
    T total = 0;
    for (int64_t i = first; i < node_count * size; i += partial_count * size) {
      const T sum = cotangents[i], element = own[i];
      cotangents[i] = sum * weight;
      if (sum != 0) total += sum * element;
    }
    partials.Get()[first] = total;
  });
}

template <class T>
__global__ void SumWeightTermsKernel(BatchedPointer<T> partials, int64_t partial_count,
                                     int64_t size, BatchedPointer<T> weight_terms) {
  ForEachInPlane(size, [&](int64_t i) {
    T total = 0;
    for (int64_t p = 0; p < partial_count; ++p) total += partials.Get()[p * size + i];
    weight_terms.Get()[i] = total;
  });
}

template <class T>
void LaunchWeightTerms(const AttentionCall& call, const BatchSlice& slice, cudaStream_t stream,
                       const Workspace& workspace) {
  const HeadOperands<T> operands(call, slice);
  const BatchedPointer<T> partials{workspace.row_totals.data, workspace.row_totals.stride_bytes};
  const int64_t partial_count = std::min(call.row_count, kMaxWeightPartialCount);
  const int64_t size = call.config.head_count * call.config.width;
  const auto make_grid = [&](int64_t count) {
    return Grid{dim3(MakeStridedGrid(count).block_counts.x, 1, slice.size)};
  };
  LaunchKernel(stream, make_grid(partial_count * size), ApplyWeightsKernel<T>, operands,
               call.row_count, partials, partial_count);
  LaunchKernel(stream, make_grid(size), SumWeightTermsKernel<T>, partials, partial_count, size,
               operands.arrays.weight_terms);
}

Scheduler MakeScheduler(const AttentionCall& call, const ScheduledContext& context) {
  const AttentionArrays<BatchedBuffer>& arrays = call.arrays;
  const DType dtype = call.config.dtype;
  switch (call.config.pass) {
    case AttentionPass::kForward:
      return {call, context, {arrays.out, dtype}, {arrays.statistics, dtype}};
    case AttentionPass::kRowGradients:
      return {call,
              context,
              {arrays.node_cotangent, dtype},
              {arrays.deltas, dtype},
              {arrays.bias_cotangent, dtype},
              {arrays.dropout_cotangent, dtype}};
    default:
      return {call, context, {arrays.node_cotangent, dtype}, {arrays.values_cotangent, dtype}};
  }
}

template <class T>
void RunPass(const AttentionCall& call, const ScheduledContext& context) {
  const Scheduler scheduler = MakeScheduler(call, context);
  const Workspace& workspace = scheduler.workspace();
  ForEachSlice(call.batch, [&](const BatchSlice& slice) {
    const HeadOperands<T> operands(call, slice);
    if (call.config.pass == AttentionPass::kForward) {
      return scheduler.Run(slice, ForwardOp<T>{{{operands}, workspace, context.plan}});
    }
    const RowOutput<GradientReducer<T>> output{{operands}, workspace, context.plan};
    if (call.config.pass == AttentionPass::kColumnGradients) {
      return scheduler.Run(slice, GradientOp<T, true>{output});
    }
    const EdgeCotangents<T> edge_cotangents{
        operands.arrays.bias_cotangent, operands.arrays.dropout_cotangent, call.config.head_count};
    scheduler.Run(slice, RowGradientOp<T>{{output}, edge_cotangents});
  });
  // After the last slice, so that a poisoned `node_cotangent` poisons `weight_terms`.
  if (!call.arrays.weight_terms.data) return;
  ForEachSlice(call.batch, [&](const BatchSlice& slice) {
    LaunchWeightTerms<T>(call, slice, context.stream, workspace);
  });
}

}  // namespace

void Attend(const AttentionCall& call, const ScheduledContext& context) {
  (call.config.dtype == DType::kF32 ? RunPass<float> : RunPass<double>)(call, context);
}

}  // namespace jaxops::cuda
