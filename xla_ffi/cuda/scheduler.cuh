// The kernel that runs every row-wise operation. A subwarp owns one segment at a time, and no
// subwarp waits for another warp.
//
// An operation is a struct with a `kPolicy` and `void Process(Subwarp&) const`, usually through
// wide.cuh or narrow.cuh. If it has a `row_output`, which is a RowOutput, a second kernel combines
// its long rows. If it has a `slot_output`, which is a SlotOutput, the padding's slots are set to
// zero.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "xla_ffi/cuda/pattern.cuh"
#include "xla_ffi/cuda/row_output.cuh"

namespace jaxops::cuda {

template <class Op>
concept HasRowOutput = requires(Op op) { op.row_output; };

template <class Op>
concept HasSlotOutput = requires(Op op) { op.slot_output; };

inline constexpr int kSegmentBlockSize = 128;

struct KernelPolicy {
  // Without a limit, ptxas saves registers by waiting for each load before it issues the next.
  int register_limit;
  bool has_compact_kernel;  // Each one adds to the build time, so only the common cases have one.
};

// The arguments of SegmentKernel that are the same for every operation.
struct Traversal {
  Schedule schedule;
  Pattern pattern;
  FailureFlag flag;
  int lane_count, log2_lane_count;
  uint32_t first_tile, tile_count;  // This launch has gridDim.y of the tiles.
};

// The state of one lane of a subwarp. All lanes of a warp call Process together, so a subwarp
// without a segment gets an inactive and empty one.
template <class Offset>
struct Subwarp {
  const Traversal& traversal;
  int lane;
  Segment segment;
  bool is_active;
  uint32_t has_invalid_index;

  // `offset` counts from the start of the segment.
  __device__ Offset GetIndex(uint32_t offset) const { return segment.GetBegin<Offset>() + offset; }

  __device__ uint32_t GetOrdinal(uint32_t offset) const { return GetIndex(offset) + 1; }

  __device__ Offset LoadSlot(int offset) const {
    return traversal.pattern.LoadSlot(GetIndex(offset), offset < segment.GetLength());
  }

  __device__ Entry<Offset> LoadEntry(int offset, Offset slot) const {
    return traversal.pattern.LoadEntry(GetIndex(offset), slot, offset < segment.GetLength());
  }

  // Whether the column can be gathered. For a stored entry that cannot, the call fails.
  __device__ bool CheckColumn(uint32_t column, bool is_stored) {
    const bool is_valid = column < traversal.pattern.column_count;
    has_invalid_index |= is_stored && !is_valid;
    return is_stored && is_valid;
  }
};

// Returns whether every slot of the padding was valid.
template <class Output>
__device__ bool ClearPadding(const Output& output, const Traversal& traversal) {
  const Pattern& pattern = traversal.pattern;
  const uint64_t nnz = LoadReadOnly(&traversal.schedule.header.Get()->nnz);
  bool is_valid = true;
  ForEachInPlane(pattern.capacity - nnz, [&](uint64_t offset) {
    const uint64_t slot = pattern.LoadSlot(nnz + offset);
    is_valid &= slot < pattern.capacity;
    if (slot < pattern.capacity) output.Store(slot, {});
  });
  return is_valid;
}

// Full segments come first, so that the kernel ends on short ones. With 32-bit offsets the kernel
// is compact: it takes only int32 indices and one batch element, and its pointers are constants.
template <class Op, class Offset>
__global__ JAXOPS_LAUNCH_BOUNDS(kSegmentBlockSize, Op::kPolicy.register_limit) void SegmentKernel(
    const __grid_constant__ Op op, const __grid_constant__ Traversal traversal) {
  if constexpr (sizeof(Offset) == sizeof(uint32_t)) __builtin_assume(blockIdx.z == 0);
  const Schedule& schedule = traversal.schedule;
  const uint32_t full_count = LoadReadOnly(&schedule.header.Get()->full_segment_count);
  if (LoadReadOnly(&schedule.header.Get()->has_invalid_indptr)) return traversal.flag.Raise();

  const uint32_t segment_count = full_count + schedule.bounds.row_count;
  const uint32_t subwarps_per_block = kSegmentBlockSize >> traversal.log2_lane_count;
  Subwarp<Offset> subwarp{traversal, int(threadIdx.x & (traversal.lane_count - 1))};
#pragma unroll 1
  for (uint32_t first = blockIdx.x * subwarps_per_block; first < segment_count;
       first += gridDim.x * subwarps_per_block) {
    const uint32_t index = first + (threadIdx.x >> traversal.log2_lane_count);
    const uint32_t position =
        index < full_count ? schedule.bounds.row_count + index : index - full_count;
    subwarp.is_active = index < segment_count;
    subwarp.segment = LoadReadOnly(schedule.GetLastSegments() + position, subwarp.is_active);
    op.Process(subwarp);
  }
  if constexpr (HasSlotOutput<Op>) {
    subwarp.has_invalid_index |= !ClearPadding(op.slot_output, traversal);
  }
  if (subwarp.has_invalid_index) traversal.flag.Raise();
}

// The number of segments is known only on the device, where blocks stride over them.
inline int64_t SelectBlockCount(const ScheduleBounds& bounds, int lane_count) {
  // About one wave, in which surplus blocks cost nothing.
  constexpr int64_t kFreeBlockCount = kMaxGridSize / 32;
  // Keeps the kernel's 32-bit counter from wrapping.
  constexpr int64_t kMaxBlockCount = kMaxGridSize * 64;
  const int64_t subwarps_per_block = kSegmentBlockSize / lane_count;
  const int64_t bound =
      CeilDiv(int64_t{bounds.row_count} + bounds.full_segment_count, subwarps_per_block);
  // At least half of the bound, and exact if no row is long.
  const int64_t estimate =
      CeilDiv(std::max(bounds.row_count, bounds.full_segment_count), subwarps_per_block);
  // With an odd count, no block gets the longest segments of every window.
  return std::min({std::max(estimate, kFreeBlockCount), bound, kMaxBlockCount}) | 1;
}

struct ResultBuffer {
  BatchedBuffer buffer;
  DType dtype;
};

// Launches the kernels of one call.
class Scheduler {
 public:
  // An invalid index poisons the results.
  Scheduler(const IndexedCall& call, const ScheduledContext& context, const ResultBuffer& result,
            const ResultBuffer& second_result = {}, const ResultBuffer& third_result = {},
            const ResultBuffer& fourth_result = {})
      : call_(call),
        context_(context),
        workspace_(AllocateWorkspace(context)),
        results_{{call.batch, result.buffer, result.dtype},
                 {call.batch, second_result.buffer, second_result.dtype},
                 {call.batch, third_result.buffer, third_result.dtype},
                 {call.batch, fourth_result.buffer, fourth_result.dtype}} {}

  const Workspace& workspace() const { return workspace_; }

  // Runs `op` on one slice of the batch. The last pass over the last slice also handles a failure
  // of any pass before it.
  template <class Op>
  void Run(const BatchSlice& slice, const Op& op, bool is_last_pass = true) const {
    const Plan& plan = context_.plan;
    const Schedule schedule{slice.Select<ScheduleHeader>(context_.schedule),
                            {plan.size.row_count, plan.size.capacity, plan.segment_length}};
    LaunchSegments(slice, op, schedule);
    const FailureHandler failure{workspace_.flag,
                                 context_.recorder,
                                 slice.Select<const void>(call_.csr_index.indptr),
                                 call_.row_count,
                                 {call_, slice},
                                 is_last_pass && slice.is_last,
                                 {results_[0], results_[1], results_[2], results_[3]}};
    if constexpr (HasRowOutput<Op>) {
      LaunchCombine(context_.stream, op.row_output, schedule, slice.size, failure);
    } else {
      LaunchFailureCheck(context_.stream, slice.size, failure);
    }
  }

 private:
  static Workspace AllocateWorkspace(const ScheduledContext& context) {
    Arena arena(context);
    return {context.plan, arena};
  }

  template <class Op>
  void LaunchSegments(const BatchSlice& slice, const Op& op, const Schedule& schedule) const {
    const Plan& plan = context_.plan;
    const int64_t block_count = SelectBlockCount(schedule.bounds, plan.lane_count);
    auto kernel = SegmentKernel<Op, uint64_t>;
    if constexpr (Op::kPolicy.has_compact_kernel) {
      const bool is_compact = slice.size == 1 && call_.index_dtype == DType::kS32;
      if (is_compact) kernel = SegmentKernel<Op, uint32_t>;
    }
    // With a width of 0, an operation still has slots to write and indices to check.
    const int64_t tile_count = std::max<int64_t>(plan.GetTileCount(), 1);
    // A dot product is carried from tile to tile, so those launches take one each.
    const int64_t tiles_per_launch = HasSlotOutput<Op> ? 1 : kMaxGridSize;
    for (int64_t first = 0; first < tile_count; first += tiles_per_launch) {
      const Traversal traversal{schedule,
                                {call_, slice},
                                workspace_.flag,
                                plan.lane_count,
                                std::countr_zero<uint32_t>(plan.lane_count),
                                uint32_t(first),
                                uint32_t(tile_count)};
      const dim3 block_counts(block_count, std::min(tiles_per_launch, tile_count - first),
                              slice.size);
      LaunchKernel(context_.stream, {block_counts, kSegmentBlockSize}, kernel, op, traversal);
    }
  }

  const IndexedCall& call_;
  const ScheduledContext& context_;
  const Workspace workspace_;
  const PoisonTarget results_[4];
};

}  // namespace jaxops::cuda
