// Builds a schedule, and checks indptr and the guard.
//
// A block takes a window of consecutive rows, and sorts their last segments by length. So the
// subwarps of a warp finish together, and rows that share columns still run at about the same time.
#include "xla_ffi/cuda/schedule.cuh"

#include <bit>

#include "xla_ffi/cuda/checks.cuh"
#include "xla_ffi/cuda/operations.h"
#include "xla_ffi/cuda/warp.cuh"

namespace jaxops::cuda {
namespace {

constexpr int kRowsPerThread = 2;
constexpr int kWindowSize = kRowsPerThread * kMaxBlockSize;

// Lengths up to 32 have a class for every 4 entries, the unroll factor. Longer ones have four
// classes for each doubling.
constexpr int kLengthClassCount = kWarpSize;

__device__ int GetLengthClass(uint32_t length) {
  const uint32_t step_count = (length + 3) / 4;
  const int shift = max(29 - __clz(step_count), 0);
  return min(4 * shift + int(step_count >> shift), kLengthClassCount - 1);
}

// The counts of a window, and then its offsets in the lists of the schedule.
enum Counter { kFullSegments, kPartials, kLongRows, kHubs, kCounterCount };

struct RowSplit {
  int64_t begin;
  uint32_t row, full_count, last_length;
  // Within the window.
  uint32_t class_rank, first_full_segment, first_partial, list_index;

  __device__ bool IsHub() const { return full_count >= kMaxSerialPartialCount; }
};

struct SharedStorage {
  uint32_t class_counts[kLengthClassCount];
  uint32_t counters[kCounterCount];
  uint32_t hub_count;
  RowSplit hubs[kWindowSize];
};

struct ScheduleBuilder {
  Schedule schedule;
  BatchedPointer<const void> indptr;
  bool is_int64;
  int64_t capacity;
  int log2_segment_length;

  // An invalid row counts as empty.
  __device__ RowSplit SplitRow(uint32_t row) const {
    const Indices pointers{indptr.Get(), is_int64};
    const int64_t begin = pointers[row], end = pointers[row + 1];
    if (begin < 0 || begin > end || end > capacity) {
      schedule.header.Get()->has_invalid_indptr = true;
      return {0, row};
    }
    const int64_t full_count = max(end - begin - 1, int64_t{0}) >> log2_segment_length;
    return {begin, row, uint32_t(full_count),
            uint32_t(end - begin - (full_count << log2_segment_length))};
  }

  // Writes every `stride`th full segment from `first` on. The rows of an invalid indptr may
  // overlap, and so exceed the bounds.
  __device__ void WriteFullSegments(const RowSplit& split, const uint32_t* offsets, uint32_t first,
                                    uint32_t stride) const {
    for (uint32_t i = first; i < split.full_count; i += stride) {
      const uint32_t index = offsets[kFullSegments] + split.first_full_segment + i;
      if (index >= schedule.bounds.full_segment_count) return;
      schedule.GetFullSegments()[index] = Segment::Make(
          split.row, offsets[kPartials] + split.first_partial + i,
          split.begin + (int64_t{i} << log2_segment_length), 1 << log2_segment_length);
    }
  }

  __device__ void WriteLongRow(const RowSplit& split, const uint32_t* offsets) const {
    const uint32_t index = offsets[split.IsHub() ? kHubs : kLongRows] + split.list_index;
    if (index >= schedule.bounds.long_row_count) return;
    *(split.IsHub() ? schedule.GetHub(index) : schedule.GetLongRows() + index) = {
        split.row, offsets[kPartials] + split.first_partial, split.full_count + 1};
  }
};

// One thread for each batch element.
__global__ void InitializeHeaderKernel(const ScheduleBuilder builder, const Guards guards,
                                       int64_t first_element, int64_t element_step,
                                       const Recorder recorder) {
  if (threadIdx.x != 0) return;
  ScheduleHeader& header = *builder.schedule.header.Get();
  const Indices pointers{builder.indptr.Get(), builder.is_int64};
  header = {0, pointers[0] != 0, pointers[builder.schedule.bounds.row_count]};
  const int64_t element = first_element + blockIdx.z * element_step;
  if (guards.count == 0 || guards.CheckGuard(element).IsSatisfied()) return;
  header.has_invalid_indptr = true;
  // No later kernel reads the guards. Only the first block with a violation writes the record.
  for (int64_t earlier = first_element; earlier < element; earlier += element_step) {
    if (!guards.CheckGuard(earlier).IsSatisfied()) return;
  }
  recorder.Record(guards.CheckGuard(element), SourceLocation::GetCurrent(), blockIdx.z,
                  threadIdx.x);
}

__global__ __launch_bounds__(kMaxBlockSize) void BuildScheduleKernel(
    const __grid_constant__ ScheduleBuilder builder) {
  __shared__ SharedStorage shared;
  if (threadIdx.x < kLengthClassCount) shared.class_counts[threadIdx.x] = 0;
  if (threadIdx.x < kCounterCount) shared.counters[threadIdx.x] = 0;
  __syncthreads();

  const Schedule& schedule = builder.schedule;
  const uint32_t first_row = blockIdx.x * kWindowSize;
  RowSplit splits[kRowsPerThread];
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    RowSplit& split = splits[i];
    split.row = first_row + i * kMaxBlockSize + threadIdx.x;
    if (split.row >= schedule.bounds.row_count) continue;
    split = builder.SplitRow(split.row);
    split.class_rank = atomicAdd(&shared.class_counts[GetLengthClass(split.last_length)], 1);
    if (split.full_count == 0) continue;
    split.first_full_segment = atomicAdd(&shared.counters[kFullSegments], split.full_count);
    split.first_partial = atomicAdd(&shared.counters[kPartials], split.full_count + 1);
    split.list_index = atomicAdd(&shared.counters[split.IsHub() ? kHubs : kLongRows], 1);
    if (split.IsHub()) shared.hubs[split.list_index] = split;
  }
  __syncthreads();

  if (threadIdx.x < kWarpSize) {
    // Replaces each count by the number of longer segments.
    const uint32_t count = shared.class_counts[threadIdx.x];
    uint32_t total = count;
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const uint32_t other = __shfl_sync(kFullMask, total, threadIdx.x + distance, kWarpSize);
      if (threadIdx.x + distance < kWarpSize) total += other;
    }
    shared.class_counts[threadIdx.x] = total - count;
  } else if (const int counter = threadIdx.x - kWarpSize; counter < kCounterCount) {
    ScheduleHeader& header = *schedule.header.Get();
    uint32_t* const total = counter == kFullSegments ? &header.full_segment_count
                            : counter == kPartials   ? &header.partial_count
                            : counter == kLongRows   ? &header.long_row_count
                                                     : &header.hub_count;
    const uint32_t count = shared.counters[counter];
    if (counter == kHubs) shared.hub_count = count;
    if (count > 0) shared.counters[counter] = atomicAdd(total, count);
  }
  __syncthreads();

#pragma unroll
  for (const RowSplit& split : splits) {
    if (split.row >= schedule.bounds.row_count) continue;
    const uint32_t rank = shared.class_counts[GetLengthClass(split.last_length)] + split.class_rank;
    const uint32_t partial = shared.counters[kPartials] + split.first_partial + split.full_count;
    schedule.GetLastSegments()[first_row + rank] =
        Segment::Make(split.row, split.full_count > 0 ? int32_t(partial) : -1,
                      split.begin + (int64_t{split.full_count} << builder.log2_segment_length),
                      split.last_length);
    if (split.full_count == 0) continue;
    builder.WriteLongRow(split, shared.counters);
    if (!split.IsHub()) builder.WriteFullSegments(split, shared.counters, 0, 1);
  }
  for (uint32_t hub = threadIdx.x / kWarpSize; hub < shared.hub_count;
       hub += kMaxBlockSize / kWarpSize) {
    builder.WriteFullSegments(shared.hubs[hub], shared.counters, threadIdx.x % kWarpSize,
                              kWarpSize);
  }
}

}  // namespace

int64_t GetScheduleWordCount(int64_t row_count, int64_t capacity, int segment_length) {
  return ScheduleBounds(row_count, capacity, segment_length).GetScheduleBytes() / sizeof(int32_t);
}

void BuildSchedule(const ScheduleCall& call, const LaunchContext& context) {
  ForEachSlice(call.batch, [&](const BatchSlice& slice) {
    const ScheduleBuilder builder{{slice.Select<ScheduleHeader>(call.out),
                                   {call.row_count, call.capacity, call.segment_length}},
                                  slice.Select<const void>(call.indptr),
                                  call.index_dtype == DType::kS64,
                                  call.capacity,
                                  std::countr_zero<uint32_t>(call.segment_length)};
    LaunchKernel(context.stream, {dim3(1, 1, slice.size), kWarpSize}, InitializeHeaderKernel,
                 builder, call.guards, slice.first, slice.step, context.recorder);
    if (call.row_count == 0) return;
    const dim3 block_counts(CeilDiv(call.row_count, kWindowSize), 1, slice.size);
    LaunchKernel(context.stream, {block_counts}, BuildScheduleKernel, builder);
  });
}

cudaError_t ProbeKernelImage() {
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(&attributes, BuildScheduleKernel);
}

}  // namespace jaxops::cuda
