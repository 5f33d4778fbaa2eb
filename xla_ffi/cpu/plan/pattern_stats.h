// Estimates properties of a pattern by sampling rows. Only the ends of indptr must be valid.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numbers>
#include <type_traits>

#include "xla_ffi/common/problem.h"
#include "xla_ffi/cpu/kernels.h"

namespace jaxops::cpu {

inline constexpr int64_t kSampleCount = 16;

// Returns a row below `row_count`. Multiples of the golden ratio have low discrepancy and, unlike a
// constant stride, do not all fall on the boundary of a grid.
constexpr int64_t GetSampledRow(int64_t row_count, int64_t sample) {
  const double multiple = (sample + 1) * std::numbers::phi;
  return static_cast<int64_t>((multiple - static_cast<int64_t>(multiple)) * row_count);
}

// Whether adjacent rows mostly read adjacent dense rows, as in a banded pattern. Those dense rows
// are then cached already, or prefetched by the hardware.
template <class Index>
bool HasColumnLocality(const CompressedIndex<Index>& index) {
  constexpr uint64_t kMaxColumnDistance = 8;
  constexpr int64_t kMinLocalCount = kSampleCount / 3 + 1;
  if (index.row_count < 2) return false;
  // Long rows all end in the last sixteenth of the columns, wherever their other entries are.
  const uint64_t column_limit = index.column_count - index.column_count / 16;
  int64_t local_count = 0;
  for (int64_t sample = 0; sample < kSampleCount; ++sample) {
    const int64_t row = GetSampledRow(index.row_count - 1, sample);
    const int64_t end = index.indptr[row + 1];
    const int64_t next_end = index.indptr[row + 2];
    if (0 < end && end < next_end && next_end <= index.nnz()) {
      const uint64_t last = index.indices[end - 1], next_last = index.indices[next_end - 1];
      local_count +=
          next_last - last + kMaxColumnDistance <= 2 * kMaxColumnDistance && last < column_limit;
    }
  }
  return local_count >= kMinLocalCount;
}

// Whether most entries are in i-nodes.
template <class Index>
bool HasInodes(const CompressedIndex<Index>& index) {
  // For shorter rows, the comparison costs more than it saves.
  constexpr int64_t kMinRowLength = 8;
  // Two thirds of the matches that a matrix of only i-nodes has.
  constexpr int64_t kMinMatchCount = kSampleCount * (kInodeRows - 1) * 2 / 3 + 1;
  if (index.row_count < 2 * kInodeRows) return false;
  int64_t match_count = 0;
  for (int64_t sample = 0; sample < kSampleCount; ++sample) {
    const Index* const row_starts =
        index.indptr + GetSampledRow(index.row_count - 2 * kInodeRows, sample);
    // Each row of an i-node but the last has the length and last column of the next row.
    for (int r = 0; r < kInodeRows; ++r) {
      const int64_t begin = row_starts[r], middle = row_starts[r + 1], end = row_starts[r + 2];
      match_count += 0 <= begin && begin < middle && middle < end && end <= index.nnz() &&
                     middle - begin >= kMinRowLength && middle - begin == end - middle &&
                     index.indices[middle - 1] == index.indices[end - 1];
    }
  }
  return match_count >= kMinMatchCount;
}

template <class Index>
uint64_t GetMaxRowLength(const CompressedIndex<Index>& index) {
  using Unsigned = std::make_unsigned_t<Index>;
  Unsigned max_length = 0;
  for (int64_t r = 0; r < index.row_count; ++r) {
    max_length = std::max(max_length, Unsigned(index.indptr[r + 1]) - Unsigned(index.indptr[r]));
  }
  return max_length;
}

}  // namespace jaxops::cpu
