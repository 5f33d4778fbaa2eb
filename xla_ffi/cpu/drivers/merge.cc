// Merges two patterns in two passes. The first ranks each entry among the distinct columns of its
// row, and the second adds the row's offset.
#include <algorithm>
#include <memory>
#include <optional>

#include "xla_ffi/cpu/drivers/row_builder.h"

namespace jaxops::cpu {
namespace {

constexpr int64_t kRankCostPerEntry = 8;
constexpr int64_t kWriteCostPerEntry = 2;

// One row of an operand, and the rank of each of its entries.
template <class Index>
struct RankedRow {
  const Index* columns;
  Index* ranks;
  int64_t length;

  bool IsStrictlySorted() const {
    int is_unsorted = 0;
    for (int64_t i = 1; i < length; ++i) is_unsorted |= columns[i] <= columns[i - 1];
    return !is_unsorted;
  }
};

// An operand, and storage for its ranks in the order of its entries.
template <class Index>
class Operand {
 public:
  Operand(const CompressedIndex<Index>& index, Index* inverse)
      : index_(index),
        inverse_(inverse),
        storage_(std::make_unique_for_overwrite<Index[]>(index.value_indices ? index.nnz() : 0)),
        ranks_(index.value_indices ? storage_.get() : inverse) {}

  RankedRow<Index> GetRow(int64_t row) const {
    const int64_t begin = index_.indptr[row];
    return {index_.indices + begin, ranks_ + begin, index_.indptr[row + 1] - begin};
  }

  void WriteRow(int64_t row, const PatternBuffers<Index>& out) const {
    const Index offset = out.indptr[row];
    for (int64_t e = index_.indptr[row], end = index_.indptr[row + 1]; e < end; ++e) {
      const Index out_slot = offset + ranks_[e];
      out.indices[out_slot] = index_.indices[e];
      inverse_[GetSlot(e)] = out_slot;
    }
  }

  void WritePadding(Index value) const {
    for (int64_t e = index_.nnz(); e < index_.capacity; ++e) inverse_[GetSlot(e)] = value;
  }

 private:
  int64_t GetSlot(int64_t entry) const {
    return index_.value_indices ? index_.value_indices[entry] : entry;
  }

  CompressedIndex<Index> index_;
  Index* inverse_;
  std::unique_ptr<Index[]> storage_;
  Index* ranks_;
};

// Each of these returns the number of distinct columns.
template <class Index>
Index RankSortedRows(const RankedRow<Index>& a, const RankedRow<Index>& b) {
  Index rank = 0;
  int64_t i = 0, j = 0;
  // Without a branch: the entry that does not advance is written again.
  while (i < a.length && j < b.length) {
    const Index a_column = a.columns[i], b_column = b.columns[j];
    a.ranks[i] = b.ranks[j] = rank++;
    i += a_column <= b_column;
    j += b_column <= a_column;
  }
  while (i < a.length) a.ranks[i++] = rank++;
  while (j < b.length) b.ranks[j++] = rank++;
  return rank;
}

template <class Index>
Index RankAnyRows(const RankedRow<Index>& a, const RankedRow<Index>& b, ColumnSet& set,
                  uint32_t* column_ranks) {
  for (const auto& row : {a, b}) set.Insert(row.columns, row.length);
  Index count = 0;
  for (const uint32_t column : set.Drain()) column_ranks[column] = count++;
  for (const auto& row : {a, b}) {
    for (int64_t i = 0; i < row.length; ++i) row.ranks[i] = column_ranks[row.columns[i]];
  }
  return count;
}

}  // namespace

template <class Index>
bool Solve(const MergeProblem<Index>& problem, const Executor& executor) {
  if (!IsValid(problem.a) || !IsValid(problem.b)) return false;
  const Operand<Index> a(problem.a, problem.a_inverse), b(problem.b, problem.b_inverse);
  const PatternBuffers<Index>& out = problem.out;
  const int64_t column_count = problem.a.column_count;
  const auto count_entries_before = [&](int64_t row) {
    return int64_t{problem.a.indptr[row]} + problem.b.indptr[row];
  };

  ForEachRow(executor, out.row_count, count_entries_before, kRankCostPerEntry, [&] {
    return [&, set = ColumnSet(column_count),
            ranks = std::make_unique_for_overwrite<uint32_t[]>(column_count)](int64_t row) mutable {
      const RankedRow<Index> a_row = a.GetRow(row), b_row = b.GetRow(row);
      out.indptr[row + 1] = a_row.IsStrictlySorted() && b_row.IsStrictlySorted()
                                ? RankSortedRows(a_row, b_row)
                                : RankAnyRows(a_row, b_row, set, ranks.get());
    };
  });
  if (!AccumulateRowLengths(out)) return false;

  ForEachRow(executor, out.row_count, count_entries_before, kWriteCostPerEntry, [&] {
    return [&](int64_t row) {
      a.WriteRow(row, out);
      b.WriteRow(row, out);
    };
  });
  a.WritePadding(out.capacity);
  b.WritePadding(out.capacity);
  return true;
}

template bool Solve(const MergeProblem<int32_t>&, const Executor&);
template bool Solve(const MergeProblem<int64_t>&, const Executor&);

}  // namespace jaxops::cpu
