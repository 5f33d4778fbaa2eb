// Fused attention on the segment scheduler.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "xla_ffi/common/attention.h"
#include "xla_ffi/cuda/operations.h"

namespace jaxops::cuda {

// The vectors that each head occupies in a plan's width: a power of two, or a multiple of the warp
// size. So the lanes of a head are an aligned part of a subwarp. `head_width` is the larger of the
// two widths.
inline int64_t GetHeadVectorCount(int64_t head_width, DType dtype) {
  const int64_t count = CeilDiv(head_width, kVectorBytes / GetByteWidth(dtype));
  return count <= kWarpSize ? std::bit_ceil<uint64_t>(count)
                            : CeilDiv(count, kWarpSize) * kWarpSize;
}

// The plan of any pass. `row_count` is that of the index that the pass traverses.
inline Plan MakeAttentionPlan(int64_t batch_size, int64_t row_count, int64_t capacity,
                              int64_t head_count, int64_t head_width, DType dtype) {
  const int64_t width =
      head_count * GetHeadVectorCount(head_width, dtype) * kVectorBytes / GetByteWidth(dtype);
  return MakePlan(Operation::kAttention, {batch_size, row_count, capacity, width, 0, dtype});
}

void Attend(const AttentionCall& call, const ScheduledContext& context);

}  // namespace jaxops::cuda
