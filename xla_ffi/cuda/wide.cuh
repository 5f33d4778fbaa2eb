// Traverses a segment with the subwarp's lanes along the dense width.
//
// Each lane loads one entry of a chunk, so those loads are coalesced. The entries are then
// broadcast kUnroll at a time, and each lane gathers its N vectors of their dense rows.
#pragma once

#include <cstdint>

#include "xla_ffi/cuda/term.cuh"
#include "xla_ffi/cuda/warp.cuh"

namespace jaxops::cuda {

template <class Op, int N>
struct WideTraversal : Op {
  static constexpr int kUnroll = kMinWideLaneCount;
  using Payload = typename Op::Payload;
  using Sum = AccumulatorType<typename Op::Element>;

  // Other types need more registers, for wider elements or for more sums.
  static constexpr int kExtraRegisters = sizeof(typename Op::Element) == sizeof(float) ? 0 : 32 * N;
  static constexpr KernelPolicy kPolicy = {
      Op::kRegisterLimits[N - 1] + kExtraRegisters,
      RealFloating<typename Op::Element> && sizeof(typename Op::Vector) == kVectorBytes};

  uint32_t vector_count;

  WideTraversal(const Op& op, const Plan& plan) : Op(op), vector_count(plan.GetVectorCount()) {}

  __device__ void Process(auto& subwarp) const {
    const Traversal& traversal = subwarp.traversal;
    const Segment& segment = subwarp.segment;
    const int lane = subwarp.lane, lane_count = traversal.lane_count, length = segment.GetLength();
    const uint32_t tile = traversal.first_tile + blockIdx.y;

    // Entries are loaded one chunk ahead, and so their slots two.
    auto next_slot = subwarp.LoadSlot(lane_count + lane);
    auto next = subwarp.LoadEntry(lane, subwarp.LoadSlot(lane));
    Payload next_payload = this->LoadPayload(next);

    uint32_t vector_indices[N], column_limits[N];
    decltype(this->LoadRow(0, 0)) rows[N] = {};
    typename StateTraits<Op>::Type states[N] = {};
#pragma unroll
    for (int n = 0; n < N; ++n) {
      vector_indices[n] = (tile * N + n) * lane_count + lane;
      const bool is_active = subwarp.is_active && vector_indices[n] < vector_count;
      column_limits[n] = is_active ? traversal.pattern.column_count : 0;
      if (is_active) rows[n] = this->LoadRow(segment.row, vector_indices[n]);
    }

    // The loops run as long as any subwarp of the warp has entries, so shuffles take the full mask.
#pragma unroll 1
    for (int offset = 0; __any_sync(kFullMask, offset < length); offset += lane_count) {
      const auto slot = next.slot;
      const uint32_t column = next.GetColumn();
      const Payload payload = next_payload;
      const bool is_valid = subwarp.CheckColumn(column, offset + lane < length);
      next = subwarp.LoadEntry(offset + lane_count + lane, next_slot);
      next_payload = this->LoadPayload(next);
      next_slot = subwarp.LoadSlot(offset + 2 * lane_count + lane);

      Sum lane_dot = {};
      int source = 0;
#pragma unroll 1
      do {
        Term<Payload> terms[kUnroll][N];
        decltype(this->Gather(rows[0], terms[0][0], 0)) operands[kUnroll][N];
#pragma unroll
        for (int u = 0; u < kUnroll; ++u) {
          Term<Payload> term{Broadcast(column, source + u, lane_count),
                             {},
                             subwarp.GetOrdinal(offset + source + u)};
#pragma unroll
          for (int n = 0; n < N; ++n) {
            term.is_active = term.column < column_limits[n];
            terms[u][n] = term;
            operands[u][n] = this->Gather(rows[n], term, vector_indices[n]);
          }
        }
        // After the gathers, so that ptxas issues all of those before it waits for one.
#pragma unroll
        for (int u = 0; u < kUnroll; ++u) {
          const Payload entry_payload = Broadcast(payload, source + u, lane_count);
#pragma unroll
          for (int n = 0; n < N; ++n) terms[u][n].payload = entry_payload;
        }
        Sum dots[kUnroll] = {};
#pragma unroll
        for (int u = 0; u < kUnroll; ++u) {
#pragma unroll
          for (int n = 0; n < N; ++n) {
            if constexpr (HasRowOutput<Op>) {
              this->Accumulate(states[n], terms[u][n], operands[u][n]);
            }
            if constexpr (HasSlotOutput<Op>) {
              this->AddDot(dots[u], rows[n], terms[u][n], operands[u][n]);
            }
          }
        }
        if constexpr (HasSlotOutput<Op>) {
          // Each dot product ends in the lane that loaded its entry.
          const Sum dot = ReduceScatter(dots, lane, lane_count);
          if (lane >= source) lane_dot = dot;
        }
        source += kUnroll;
      } while (source < lane_count && __any_sync(kFullMask, offset + source < length));

      if constexpr (HasSlotOutput<Op>) {
        if (is_valid) StoreDot(traversal, subwarp.GetIndex(offset + lane), slot, lane_dot);
      }
    }

    if constexpr (HasRowOutput<Op>) {
#pragma unroll
      for (int n = 0; n < N; ++n) {
        if (subwarp.is_active && vector_indices[n] < vector_count) {
          this->row_output.Store(states[n], segment, vector_indices[n]);
        }
      }
    }
  }

 private:
  __device__ void StoreDot(const Traversal& traversal, uint64_t index, uint64_t slot,
                           Sum dot) const {
    if (traversal.first_tile > 0) dot = this->slot_output.GetCarry(index) + dot;
    if (traversal.first_tile + 1 == traversal.tile_count) return this->slot_output.Store(slot, dot);
    this->slot_output.GetCarry(index) = dot;
  }
};

template <int N = 1, class Op>
WideTraversal<Op, N> TraverseWide(const Op& op, const Plan& plan) {
  return {op, plan};
}

}  // namespace jaxops::cuda
