// Splits a compressed index into chunks of equal cost, counting rows as well as entries. The splits
// depend only on the matrix and `chunk_count`, never on the thread count, so the order of every sum
// is fixed.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <optional>

#include "xla_ffi/common/problem.h"
#include "xla_ffi/cpu/kernels.h"
#include "xla_ffi/cpu/runtime/parallel.h"

namespace jaxops::cpu {

// The cost of starting a row and storing its result, in entries.
inline constexpr int64_t kRowCost = 3;

// A position in the matrix: before `entry`, within `row` or at its start.
struct SplitCoordinate {
  int64_t row;
  int64_t entry;
};

struct Chunk {
  SplitCoordinate begin;
  SplitCoordinate end;
};

// Whether the first and last values of indptr are valid. All other functions here require this.
template <class Index>
bool HasValidIndptrEnds(const CompressedIndex<Index>& index) {
  return index.indptr[0] == 0 && index.nnz() >= 0 && index.nnz() <= index.capacity;
}

// Whether indptr[first] to indptr[last] never decrease and lie within the entries.
template <class Index>
bool HasValidRows(const CompressedIndex<Index>& index, int64_t first, int64_t last) {
  int decreases = 0;
  for (int64_t r = first; r < last; ++r) decreases |= index.indptr[r + 1] < index.indptr[r];
  return !decreases && index.indptr[first] >= 0 && index.indptr[last] <= index.nnz();
}

constexpr int64_t GetTraversalCost(int64_t row_count, int64_t nnz) {
  return nnz + kRowCost * row_count;
}

// Enough chunks to balance the load of many threads, each large enough to amortize its binary
// search. A power of two divides evenly among common thread counts.
constexpr int64_t CountChunks(int64_t cost) {
  const int64_t max_count = cost / kWakeupCost;
  return std::bit_floor<uint64_t>(
      std::clamp<int64_t>(std::min(max_count, 8 + max_count / 8), 1, 512));
}

template <class Index>
SplitCoordinate FindSplitCoordinate(const CompressedIndex<Index>& index, int64_t chunk_count,
                                    int64_t chunk) {
  if (chunk == 0) return {0, 0};
  if (chunk == chunk_count) return {index.row_count, index.nnz()};
  const int64_t target =
      GetSplitPoint(GetTraversalCost(index.row_count, index.nnz()), chunk_count, chunk);
  const int64_t row = BinarySearchLast(
      0, index.row_count - 1, [&](int64_t r) { return index.indptr[r] <= target - kRowCost * r; });
  const int64_t start = std::clamp<int64_t>(index.indptr[row], 0, index.nnz());
  const int64_t stop = std::clamp<int64_t>(index.indptr[row + 1], start, index.nnz());
  const int64_t offset_in_row = std::min(target - kRowCost * row, stop - 1) - start;
  return {row, start + std::max<int64_t>(offset_in_row, 0) / kMaxBlockEntries * kMaxBlockEntries};
}

// Returns std::nullopt if the part of indptr that the chunk reads is invalid. All chunks together
// validate the whole indptr.
template <class Index>
std::optional<Chunk> FindChunk(const CompressedIndex<Index>& index, int64_t chunk_count,
                               int64_t chunk) {
  const SplitCoordinate begin = FindSplitCoordinate(index, chunk_count, chunk);
  const SplitCoordinate end = FindSplitCoordinate(index, chunk_count, chunk + 1);
  if (begin.row > end.row ||
      !HasValidRows(index, begin.row, std::min(end.row + 1, index.row_count))) {
    return std::nullopt;
  }
  return Chunk{begin, end};
}

// The input of one kernel call: whole rows, or one segment of a row with over kMaxBlockEntries
// entries.
struct Block {
  int64_t first_row;
  int64_t row_count;
  int64_t first_entry;
  int64_t entry_count;
  bool is_row_segment;
};

// Calls visit(block) for the blocks of a valid chunk, in order, until it returns false or throws
// InvalidIndexError.
template <class Index, class Visitor>
bool ForEachBlock(const CompressedIndex<Index>& index, const Chunk& chunk, int64_t max_rows,
                  const Visitor& visit) try {
  const Index* indptr = index.indptr;
  auto [row, entry] = chunk.begin;
  while (row < chunk.end.row || entry < chunk.end.entry) {
    const auto fits_in_block = [&, start = indptr[row]](int64_t r) {
      return indptr[r] - start <= kMaxBlockEntries;
    };
    const int64_t last = std::min(row + max_rows, chunk.end.row);
    const int64_t next = fits_in_block(last) ? last : BinarySearchLast(row, last, fits_in_block);
    const int64_t end =
        next > row ? indptr[next] : std::min<int64_t>(entry + kMaxBlockEntries, indptr[row + 1]);
    if (!visit(Block{row, std::max<int64_t>(next - row, 1), entry, end - entry, next == row})) {
      return false;
    }
    row = next > row ? next : row + (end == indptr[row + 1]);
    entry = end;
  }
  return true;
} catch (const InvalidIndexError&) {
  return false;
}

}  // namespace jaxops::cpu
