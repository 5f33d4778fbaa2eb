// Traverses a segment with the subwarp's lanes along its entries, for a width of 1 or no width.
#pragma once

#include <cstdint>

#include "xla_ffi/cuda/term.cuh"
#include "xla_ffi/cuda/warp.cuh"

namespace jaxops::cuda {

template <class T>
inline constexpr KernelPolicy kNarrowPolicy = {sizeof(T) <= 4   ? 40
                                               : sizeof(T) == 8 ? 64
                                                                : 96,
                                               RealFloating<T>};

// Calls consume(entry, term, load(entry, term)) for each of this lane's valid entries, in order.
// `load` is also called for inactive terms, and must then read nothing by their column.
template <class Offset, class Load, class Consume>
__device__ void ForEachEntry(Subwarp<Offset>& subwarp, const Load& load, const Consume& consume) {
  constexpr int kUnroll = 4;
  const int lane_count = subwarp.traversal.lane_count, length = subwarp.segment.GetLength();
#pragma unroll 1
  for (int first = subwarp.lane; first < length; first += kUnroll * lane_count) {
    Entry<Offset> entries[kUnroll];
    Term<Empty> terms[kUnroll];
    decltype(load(entries[0], terms[0])) operands[kUnroll];
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) entries[u].slot = subwarp.LoadSlot(first + u * lane_count);
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      entries[u] = subwarp.LoadEntry(first + u * lane_count, entries[u].slot);
    }
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const int offset = first + u * lane_count;
      const uint32_t column = entries[u].GetColumn();
      terms[u] = {
          column, {}, subwarp.GetOrdinal(offset), subwarp.CheckColumn(column, offset < length)};
      operands[u] = load(entries[u], terms[u]);
    }
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (terms[u].is_active) consume(entries[u], terms[u], operands[u]);
    }
  }
}

// Combines the states of the subwarp's lanes, and stores that as the segment's result.
template <class Output>
__device__ void ReduceAndStore(const Output& output, const auto& subwarp,
                               typename Output::State state) {
  state = AllReduce(state, subwarp.traversal.lane_count,
                    [&](const auto& a, const auto& b) { return output.reducer.Combine(a, b); });
  if (subwarp.is_active && subwarp.lane == 0) output.Store(state, subwarp.segment, 0);
}

// Runs an operation of term.cuh, with vectors of one element, on a single column.
template <class Op>
struct NarrowTraversal : Op {
  static constexpr KernelPolicy kPolicy = kNarrowPolicy<typename Op::Element>;

  __device__ void Process(auto& subwarp) const {
    using Payload = typename Op::Payload;
    decltype(this->LoadRow(0, 0)) row = {};
    if (subwarp.is_active) row = this->LoadRow(subwarp.segment.row, 0);
    using Operand = decltype(this->Gather(row, Term<Payload>{}, 0));
    struct Operands {
      Term<Payload> term;
      Operand operand;
    };

    typename StateTraits<Op>::Type state = {};
    ForEachEntry(
        subwarp,
        [&](const auto& entry, const Term<Empty>& column_term) {
          const Term<Payload> term{column_term.column, this->LoadPayload(entry),
                                   column_term.ordinal, column_term.is_active};
          return Operands{term, this->Gather(row, term, 0)};
        },
        [&](const auto& entry, const auto&, const Operands& loaded) {
          if constexpr (HasRowOutput<Op>) this->Accumulate(state, loaded.term, loaded.operand);
          if constexpr (HasSlotOutput<Op>) {
            AccumulatorType<typename Op::Element> dot = {};
            this->AddDot(dot, row, loaded.term, loaded.operand);
            this->slot_output.Store(entry.slot, dot);
          }
        });
    if constexpr (HasRowOutput<Op>) ReduceAndStore(this->row_output, subwarp, state);
  }
};

}  // namespace jaxops::cuda
