// Traverses a segment for message passing. The lanes of a subwarp lie along the features of the
// result. Each reads the indices itself, since an operand may be indexed by slot as well as by
// column.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "xla_ffi/cuda/message_reader.cuh"
#include "xla_ffi/cuda/scheduler.cuh"

namespace jaxops::cuda {

// Checks the indices even if the result has no features, and brings them into L1.
__device__ void CheckSegment(auto& subwarp) {
#pragma unroll 1
  for (int offset = subwarp.lane; offset < subwarp.segment.GetLength();
       offset += subwarp.traversal.lane_count) {
    subwarp.CheckColumn(subwarp.LoadEntry(offset, subwarp.LoadSlot(offset)).GetColumn(), true);
  }
}

// Calls f(entries, offset) for each kCount consecutive entries of the segment.
template <int kCount>
__device__ void ForEachEntryGroup(auto& subwarp, const auto& f) {
  const int length = subwarp.segment.GetLength();
#pragma unroll 1
  for (int first = 0; first < length; first += kCount) {
    MessageEntry entries[kCount];
#pragma unroll
    for (int u = 0; u < kCount; ++u) entries[u].slot = subwarp.LoadSlot(first + u);
#pragma unroll
    for (int u = 0; u < kCount; ++u) {
      entries[u].row = subwarp.segment.row;
      entries[u].column = subwarp.LoadEntry(first + u, entries[u].slot).GetColumn();
      entries[u].is_active = subwarp.CheckColumn(entries[u].column, first + u < length);
    }
    f(entries, first);
  }
}

// Calls f(i) for this lane's part of [0, count).
__device__ void ForEachOutput(const auto& subwarp, uint32_t count, const auto& f) {
  const Traversal& traversal = subwarp.traversal;
  const uint32_t first = (traversal.first_tile + blockIdx.y) * traversal.lane_count + subwarp.lane;
#pragma unroll 1
  for (uint32_t i = first; i < count; i += traversal.tile_count * traversal.lane_count) f(i);
}

// The partial results of the adjusted plan are no larger.
inline ScheduledContext AdjustPlan(ScheduledContext context, const MessageProduct& product,
                                   int vector_length) {
  Plan& plan = context.plan;
  plan.vector_length = product.out.strides[kInnerAxis] == 0 ? 1 : vector_length;
  plan.lane_count =
      std::clamp<int64_t>(std::bit_ceil<uint64_t>(plan.GetVectorCount()), 1, kWarpSize);
  return context;
}

// Zeroes the padding of call.products.by_slot.out, and raises `flag` for an invalid slot.
void ClearEdgePadding(const MessageCall& call, const ScheduledContext& context,
                      const BatchSlice& slice, const FailureFlag& flag);

}  // namespace jaxops::cuda
