// A schedule divides the rows of a compressed index into segments of bounded length.
//
// A row of n entries is (n - 1) / segment_length full segments and one last segment, which may be
// empty. A row with a full segment is long: each of its segments leaves a partial result, and those
// are combined in the order of the entries. So the order of the lists here affects only speed.
#pragma once

#include <algorithm>
#include <cstdint>

#include "xla_ffi/cuda/batch.cuh"

namespace jaxops::cuda {

struct alignas(16) Segment {
  static constexpr int kLengthBits = 24;

  uint32_t row;
  int32_t partial_index;  // Negative if the segment is a whole row.
  uint32_t begin_low;
  uint32_t begin_high_and_length;

  __device__ static Segment Make(uint32_t row, int32_t partial_index, uint64_t begin,
                                 uint32_t length) {
    return {row, partial_index, uint32_t(begin), uint32_t(begin >> 32) << kLengthBits | length};
  }

  // The index of the first entry.
  template <class Offset>
  __device__ Offset GetBegin() const {
    return uint64_t{begin_high_and_length >> kLengthBits} << 32 | begin_low;
  }

  __device__ int GetLength() const { return begin_high_and_length & ((1 << kLengthBits) - 1); }
};

struct alignas(16) LongRow {
  uint32_t row, first_partial, partial_count;
};

// A long row with more partial results than this is a hub, which a whole block combines.
inline constexpr uint32_t kMaxSerialPartialCount = 16;

struct alignas(16) ScheduleHeader {
  uint32_t full_segment_count;
  uint32_t has_invalid_indptr;  // If set, nothing else in the schedule may be read.
  int64_t nnz;
  uint32_t partial_count, long_row_count, hub_count;  // long_row_count excludes the hubs.
};

// Upper bounds on the counts in a ScheduleHeader.
struct ScheduleBounds {
  uint32_t row_count, full_segment_count, long_row_count;

  ScheduleBounds(int64_t matrix_row_count, int64_t capacity, int segment_length)
      : row_count(matrix_row_count),
        full_segment_count(std::max<int64_t>(capacity - 1, 0) / segment_length),
        long_row_count(std::min(row_count, full_segment_count)) {}

  __host__ __device__ int64_t GetPartialCount() const {
    return int64_t{full_segment_count} + long_row_count;
  }

  int64_t GetScheduleBytes() const {
    return sizeof(ScheduleHeader) + (int64_t{row_count} + full_segment_count) * sizeof(Segment) +
           long_row_count * sizeof(LongRow);
  }
};

// The lists follow the header in this order. Hubs fill the list of long rows from its end.
struct Schedule {
  BatchedPointer<ScheduleHeader> header;
  ScheduleBounds bounds;

  __device__ Segment* GetLastSegments() const {
    return reinterpret_cast<Segment*>(header.Get() + 1);
  }
  __device__ Segment* GetFullSegments() const { return GetLastSegments() + bounds.row_count; }
  __device__ LongRow* GetLongRows() const {
    return reinterpret_cast<LongRow*>(GetFullSegments() + bounds.full_segment_count);
  }
  __device__ LongRow* GetHub(uint32_t index) const {
    return GetLongRows() + (bounds.long_row_count - 1 - index);
  }
};

}  // namespace jaxops::cuda
