// What the operations of algebra.h share. One thread builds each row, so no result depends on the
// thread count.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>
#include <limits>
#include <memory>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "xla_ffi/cpu/algebra.h"
#include "xla_ffi/cpu/plan/partition.h"

namespace jaxops::cpu {

template <class Index>
bool AreInRange(const Index* indices, int64_t count, int64_t bound) {
  using Unsigned = std::make_unsigned_t<Index>;
  int is_outside = 0;
  for (int64_t i = 0; i < count; ++i) is_outside |= Unsigned(indices[i]) >= Unsigned(bound);
  return !is_outside;
}

// Validates a whole index, so that the loops over it need no checks.
template <class Index>
bool IsValid(const CompressedIndex<Index>& index) {
  return HasValidIndptrEnds(index) && HasValidRows(index, 0, index.row_count) &&
         AreInRange(index.indices, index.nnz(), index.column_count) &&
         (!index.value_indices || AreInRange(index.value_indices, index.capacity, index.capacity));
}

// Calls visit_row(row) for each row, where each worker gets its `visit_row` from make_visitor(), so
// that it can own a workspace. count_entries_before(row) balances the chunks, and `entry_cost` is
// the mean cost of each of those entries.
template <class CountEntries, class MakeVisitor>
void ForEachRow(const Executor& executor, int64_t row_count,
                const CountEntries& count_entries_before, int64_t entry_cost,
                const MakeVisitor& make_visitor) {
  const auto get_cost_before = [&](int64_t row) {
    return GetTraversalCost(row, count_entries_before(row));
  };
  const int64_t total = get_cost_before(row_count), cost = total * entry_cost;
  const int64_t chunk_count = CountChunks(cost);
  const auto find_first_row = [&](int64_t chunk) {
    const int64_t target = GetSplitPoint(total, chunk_count, chunk);
    return BinarySearchLast(0, row_count, [&](int64_t r) { return get_cost_before(r) <= target; });
  };
  std::atomic<int64_t> next_chunk = 0;
  ParallelFor(executor, CountWorkers(executor.thread_count, chunk_count, cost), cost, [&](int64_t) {
    int64_t chunk = next_chunk++;
    if (chunk >= chunk_count) return true;
    for (auto visit_row = make_visitor(); chunk < chunk_count; chunk = next_chunk++) {
      const int64_t end = find_first_row(chunk + 1);
      for (int64_t row = find_first_row(chunk); row < end; ++row) visit_row(row);
    }
    return true;
  });
}

// Turns the row lengths in out.indptr[1:] into offsets, and fills the padding. Returns whether the
// entries fit.
template <class Index>
bool AccumulateRowLengths(const PatternBuffers<Index>& out) {
  constexpr uint64_t kMaxOffset = std::numeric_limits<Index>::max();
  uint64_t nnz = out.indptr[0] = 0;
  for (int64_t row = 1; row <= out.row_count; ++row) {
    out.indptr[row] = nnz = std::min<uint64_t>(nnz + out.indptr[row], kMaxOffset);
  }
  if (nnz > uint64_t(out.capacity) || nnz == kMaxOffset) return false;
  std::fill(out.indices + nnz, out.indices + out.capacity, 0);
  return true;
}

// Sorts the columns of one row at a time and drops duplicates, in linear time. It is a tree of
// bitmaps, in which each bit tells whether a word of the level below is nonzero.
class ColumnSet {
 public:
  explicit ColumnSet(int64_t column_count)
      : columns_(std::make_unique_for_overwrite<uint32_t[]>(column_count + 1)),
        parents_(std::make_unique_for_overwrite<uint32_t[]>(column_count + 1)) {
    int64_t word_count = 0, bit_count = std::max<int64_t>(column_count, 1);
    do {
      level_offsets_[level_count_++] = word_count;
      word_count += bit_count = CeilDiv(bit_count, 64);
    } while (bit_count > 1);
    words_.resize(word_count);
  }

  template <class Index>
  void Insert(const Index* columns, int64_t count) {
    for (int level = 0; level < level_count_; ++level) {
      uint64_t* const words = words_.data() + level_offsets_[level];
      for (int64_t i = 0; i < count; ++i) {
        const uint32_t bit = uint32_t(columns[i]) >> 6 * level;
        words[bit / 64] |= uint64_t{1} << bit % 64;
      }
    }
  }

  // Returns the columns in order, and empties the set.
  std::span<const uint32_t> Drain() {
    size_t count = 1;
    columns_[0] = 0;
    for (int level = level_count_ - 1; level >= 0; --level) {
      std::swap(columns_, parents_);
      uint64_t* const words = words_.data() + level_offsets_[level];
      uint32_t* next = columns_.get();
      for (const uint32_t parent : std::span(parents_.get(), count)) {
        for (uint64_t word = std::exchange(words[parent], 0); word != 0; word &= word - 1) {
          *next++ = parent * 64 + std::countr_zero(word);
        }
      }
      count = next - columns_.get();
    }
    return {columns_.get(), count};
  }

 private:
  static constexpr int kMaxLevelCount = 6;  // 64^6 exceeds kMaxDimension.

  int level_count_ = 0;
  int64_t level_offsets_[kMaxLevelCount];
  std::vector<uint64_t> words_;
  std::unique_ptr<uint32_t[]> columns_, parents_;
};

}  // namespace jaxops::cpu
