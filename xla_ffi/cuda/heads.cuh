// Lays a subwarp's lanes along the heads of attention, and computes each entry's score.
#pragma once

#include <cmath>
#include <cstdint>

#include "xla_ffi/cuda/attention.h"
#include "xla_ffi/cuda/dense.cuh"
#include "xla_ffi/cuda/scheduler.cuh"
#include "xla_ffi/cuda/warp.cuh"

namespace jaxops::cuda {

// The vector of a row that one lane owns.
struct HeadPosition {
  uint32_t head, vector_index;
  bool is_active;
};

// One entry of a segment, as every lane of the subwarp sees it.
template <class Offset>
struct HeadEntry {
  uint32_t neighbor;
  Offset slot;
  bool is_active;  // False past the segment's end, for an invalid index, and in an idle lane.
};

// An array of shape [nodes, head_count, width].
template <class T>
struct HeadArray {
  static constexpr int V = kVectorBytes / sizeof(T);
  using Vector = AlignedVector<T, V>;

  BatchedPointer<T> data;
  uint32_t row_length;
  RowLayout<V> layout;

  // Elements past the head's width are 0.
  __device__ Vector Load(uint32_t node, HeadPosition position, bool is_active = true) const {
    if (!is_active || !position.is_active) return {};
    return layout.Load(data.Get() + uint64_t{node} * row_length, position.head,
                       position.vector_index);
  }

  __device__ void Store(uint32_t node, HeadPosition position, const Vector& vector) const {
    if (position.vector_index * V >= layout.width) return;
    layout.Store(data.Get() + uint64_t{node} * row_length, position.head, position.vector_index,
                 vector);
  }
};

// The arrays of one slice of the batch.
template <class T>
struct HeadOperands {
  using Array = HeadArray<T>;
  using Vector = typename Array::Vector;
  static constexpr int V = Array::V;

  AttentionConfig config;
  AttentionArrays<BatchedPointer<T>> arrays;
  uint32_t head_vector_count;

  HeadOperands(const AttentionCall& call, const BatchSlice& slice)
      : config(call.config),
        arrays(
            call.arrays.Map([&](const BatchedBuffer& buffer) { return slice.Select<T>(buffer); })),
        head_vector_count(
            GetHeadVectorCount(std::max(config.width, config.value_width), config.dtype)) {}

  __device__ bool IsAdditive() const { return config.score == AttentionScore::kAdditive; }

  __device__ Array GetScoreArray(BatchedPointer<T> data) const {
    return {data, uint32_t(config.head_count * config.width), {uint32_t(config.width)}};
  }

  __device__ Array GetValueArray(BatchedPointer<T> data) const {
    return {data, uint32_t(config.head_count * config.value_width), {uint32_t(config.value_width)}};
  }

  // For an array of shape [nodes, part_count, head_count].
  __device__ T* GetHeadElement(BatchedPointer<T> data, uint64_t node, HeadPosition position,
                               int part_count = 1, int part = 0) const {
    return data.Get() + (node * part_count + part) * config.head_count + position.head;
  }

  __device__ HeadPosition GetPosition(uint32_t vector_index, bool is_active = true) const {
    const uint32_t head = vector_index / head_vector_count;
    return {head, vector_index - head * head_vector_count, is_active && head < config.head_count};
  }

  __device__ HeadPosition GetLanePosition(const auto& subwarp) const {
    const Traversal& traversal = subwarp.traversal;
    const uint32_t tile = traversal.first_tile + blockIdx.y;
    return GetPosition(tile * traversal.lane_count + subwarp.lane, subwarp.is_active);
  }

  // The dot product's scale is repeated in each element.
  __device__ Vector LoadWeights(HeadPosition position) const {
    if (IsAdditive()) return GetScoreArray(arrays.weights).Load(0, position);
    const T scale = LoadReadOnly(arrays.weights.Get() + position.head, position.is_active);
    Vector weights;
#pragma unroll
    for (int i = 0; i < V; ++i) weights[i] = scale;
    return weights;
  }

  __device__ T LoadEdgeElement(BatchedPointer<T> data, EdgeStrides strides, const auto& entry,
                               HeadPosition position, T fallback) const {
    if (!data.data) return fallback;
    return LoadReadOnly(data.Get() + entry.slot * strides.slot + position.head * strides.head,
                        entry.is_active, fallback);
  }

  __device__ T LoadDropoutScale(const auto& entry, HeadPosition position) const {
    return LoadEdgeElement(arrays.dropout_scale, config.dropout_strides, entry, position, 1);
  }

  // Sums compute_term(position) over a head's vectors, given `lane_term` for this lane's own. A
  // head that is wider than a warp spans several tiles, and each of them computes the whole sum.
  template <class F>
  __device__ T SumOverHead(HeadPosition position, T lane_term, const F& compute_term) const {
    if (head_vector_count > kWarpSize) {
      lane_term = 0;
#pragma unroll 1
      for (position.vector_index %= kWarpSize; position.vector_index < head_vector_count;
           position.vector_index += kWarpSize) {
        lane_term += compute_term(position);
      }
    }
    return AllReduce(lane_term, head_vector_count, [](T a, T b) { return a + b; });
  }
};

// A lane's vector of one node, for dot products with the nodes of another array.
template <class T>
struct NodeVector {
  using Vector = typename HeadArray<T>::Vector;

  uint32_t node;
  Vector elements;

  __device__ static T ComputeDot(const Vector& a, const Vector& b) {
    T sum = 0;
#pragma unroll
    for (int i = 0; i < HeadArray<T>::V; ++i) sum = fma(a[i], b[i], sum);
    return sum;
  }

  // `gathered` is this lane's vector of `others[other_node]`.
  __device__ T ComputeHeadDot(const HeadOperands<T>& operands, HeadPosition position,
                              const HeadArray<T>& own, const HeadArray<T>& others,
                              uint32_t other_node, bool is_active, const Vector& gathered) const {
    return operands.SumOverHead(position, ComputeDot(elements, gathered), [&](HeadPosition part) {
      return ComputeDot(own.Load(node, part), others.Load(other_node, part, is_active));
    });
  }
};

// Computes the scores of one node's entries. The explicit FMAs give every pass the same bits.
template <class T>
struct Scorer {
  using Vector = typename HeadArray<T>::Vector;

  const HeadOperands<T>& operands;
  const HeadPosition position;
  const HeadArray<T> nodes, neighbors;
  const NodeVector<T> own;
  const Vector weights;
  const T negative_slope;

  __device__ Scorer(const HeadOperands<T>& call_operands, HeadPosition lane_position, uint32_t node,
                    bool is_by_column)
      : operands(call_operands),
        position(lane_position),
        nodes(operands.GetScoreArray(is_by_column ? operands.arrays.v : operands.arrays.u)),
        neighbors(operands.GetScoreArray(is_by_column ? operands.arrays.u : operands.arrays.v)),
        own{node, nodes.Load(node, position)},
        weights(operands.LoadWeights(position)),
        negative_slope(LoadReadOnly(operands.arrays.negative_slope.Get())) {}

  __device__ T GetSlope(T sum) const { return sum >= 0 ? 1 : negative_slope; }

  // Returns -inf for an inactive entry.
  __device__ T ComputeScore(const auto& entry, const Vector& gathered) const {
    const T bias = operands.LoadEdgeElement(operands.arrays.bias, operands.config.bias_strides,
                                            entry, position, 0);
    const T sum = operands.SumOverHead(
        position, ComputeTerm(own.elements, gathered, weights), [&](HeadPosition part) {
          return ComputeTerm(nodes.Load(own.node, part),
                             neighbors.Load(entry.neighbor, part, entry.is_active),
                             operands.LoadWeights(part));
        });
    return entry.is_active ? fma(operands.IsAdditive() ? T{1} : weights[0], sum, bias)
                           : T(-INFINITY);
  }

 private:
  __device__ T ComputeTerm(Vector a, const Vector& b, const Vector& factors) const {
    if (!operands.IsAdditive()) return NodeVector<T>::ComputeDot(a, b);
#pragma unroll
    for (int i = 0; i < HeadArray<T>::V; ++i) a[i] = (a[i] + b[i]) * GetSlope(a[i] + b[i]);
    return NodeVector<T>::ComputeDot(a, factors);
  }
};

// Calls consume(entries) with kUnroll entries of the segment at a time. Each lane loads one entry
// of a chunk, one chunk ahead, and the entries are then broadcast.
template <int kUnroll, class Offset, class Consume>
__device__ void ForEachHeadEntry(Subwarp<Offset>& subwarp, HeadPosition position,
                                 const Consume& consume) {
  const int lane = subwarp.lane, lane_count = subwarp.traversal.lane_count;
  const int length = subwarp.segment.GetLength();
  Entry<Offset> next = subwarp.LoadEntry(lane, subwarp.LoadSlot(lane));
#pragma unroll 1
  for (int offset = 0; __any_sync(kFullMask, offset < length); offset += lane_count) {
    const bool is_valid = subwarp.CheckColumn(next.GetColumn(), offset + lane < length);
    const uint32_t neighbor = is_valid ? next.GetColumn() : kNoColumn;
    const Offset slot = next.slot;
    const int next_offset = offset + lane_count + lane;
    next = subwarp.LoadEntry(next_offset, subwarp.LoadSlot(next_offset));
    int source = 0;
#pragma unroll 1
    do {
      HeadEntry<Offset> entries[kUnroll];
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        entries[u].neighbor = Broadcast(neighbor, source + u, lane_count);
        entries[u].slot = Broadcast(slot, source + u, lane_count);
        entries[u].is_active = position.is_active && entries[u].neighbor != kNoColumn;
      }
      consume(entries);
      source += kUnroll;
    } while (source < lane_count && __any_sync(kFullMask, offset + source < length));
  }
}

}  // namespace jaxops::cuda
