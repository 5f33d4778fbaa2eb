// Sparse × sparse by Gustavson's algorithm. Each worker keeps a few dense arrays with one element
// for each column, so memory does not grow with the number of multiplications.
#include <algorithm>
#include <memory>
#include <numeric>
#include <vector>

#include "xla_ffi/cpu/drivers/arithmetic_type.h"
#include "xla_ffi/cpu/drivers/row_builder.h"

namespace jaxops::cpu {
namespace {

// ForEachRow over `a`, each of whose entries costs about a row of `b`.
template <class Index, class MakeVisitor>
void ForEachProductRow(const CompressedIndex<Index>& a, const CompressedIndex<Index>& b,
                       const Executor& executor, const MakeVisitor& make_visitor) {
  constexpr int64_t kCostPerProduct = 3;
  const int64_t entry_cost =
      kCostPerProduct * GetTraversalCost(1, b.nnz() / std::max<int64_t>(b.row_count, 1));
  const auto count_entries_before = [&](int64_t row) { return a.indptr[row]; };
  ForEachRow(executor, a.row_count, count_entries_before, entry_cost, make_visitor);
}

// Finds the distinct columns of one row of a @ b at a time.
template <class Index>
class ColumnFinder {
 public:
  ColumnFinder(const CompressedIndex<Index>& a, const CompressedIndex<Index>& b)
      : a_(a), b_(b), last_rows_(b.column_count, -1) {}

  // Returns their count, and with kStores, writes them unsorted to out[0] to out[count], of which
  // the last is overwritten with any value.
  template <bool kStores>
  int64_t Find(int32_t row, uint32_t* out = nullptr) {
    const Index *const indptr = b_.indptr, *const indices = b_.indices;
    int32_t* const last_rows = last_rows_.data();
    int64_t count = 0;
    for (const Index k : std::span(a_.indices + a_.indptr[row], a_.indices + a_.indptr[row + 1])) {
      for (const Index column : std::span(indices + indptr[k], indices + indptr[k + 1])) {
        if constexpr (kStores) out[count] = column;
        count += std::exchange(last_rows[column], row) != row;
      }
    }
    return count;
  }

 private:
  CompressedIndex<Index> a_, b_;
  std::vector<int32_t> last_rows_;  // For each column, the last row that has it.
};

template <class Index>
void CountRowLengths(const CompressedIndex<Index>& a, const CompressedIndex<Index>& b,
                     Index* lengths, const Executor& executor) {
  ForEachProductRow(a, b, executor, [&] {
    return [lengths, finder = ColumnFinder(a, b)](int64_t row) mutable {
      lengths[row] = finder.template Find<false>(row);
    };
  });
}

template <class T, class Index>
void ComputeValues(const SpgemmValuesProblem<Index>& problem, const Executor& executor) {
  const auto* const b_values = reinterpret_cast<const T*>(problem.b_values);
  const auto* const other_values = reinterpret_cast<const T*>(problem.other_values);
  auto* const out = reinterpret_cast<T*>(problem.out);
  const CompressedIndex<Index> a = problem.a, b = problem.b, c = problem.c;

  // `dense` holds a row of `c`. Each row first writes every element that it will read.
  const auto compute_c_row = [=](int64_t row, T* dense) {
    const int64_t begin = c.indptr[row], end = c.indptr[row + 1];
    for (int64_t e = begin; e < end; ++e) dense[c.indices[e]] = 0;
    for (int64_t e = a.indptr[row], a_end = a.indptr[row + 1]; e < a_end; ++e) {
      const T factor = other_values[e];
      for (int64_t f = b.indptr[a.indices[e]], b_end = b.indptr[a.indices[e] + 1]; f < b_end; ++f) {
        dense[b.indices[f]] += factor * b_values[f];
      }
    }
    for (int64_t e = begin; e < end; ++e) out[e] = dense[c.indices[e]];
  };
  const auto compute_a_row = [=](int64_t row, T* dense) {
    for (int64_t e = c.indptr[row], end = c.indptr[row + 1]; e < end; ++e) {
      dense[c.indices[e]] = other_values[e];
    }
    for (int64_t e = a.indptr[row], a_end = a.indptr[row + 1]; e < a_end; ++e) {
      T sum = 0;
      for (int64_t f = b.indptr[a.indices[e]], b_end = b.indptr[a.indices[e] + 1]; f < b_end; ++f) {
        sum += dense[b.indices[f]] * b_values[f];
      }
      out[e] = sum;
    }
  };
  ForEachProductRow(a, b, executor, [&] {
    return [&, dense = std::vector<T>(b.column_count)](int64_t row) mutable {
      problem.computes_a ? compute_a_row(row, dense.data()) : compute_c_row(row, dense.data());
    };
  });
  const CompressedIndex<Index>& out_index = problem.computes_a ? a : c;
  std::fill(out + out_index.nnz(), out + out_index.capacity, T(0));
}

}  // namespace

template <class Index>
int64_t CountProductEntries(const CompressedIndex<Index>& a, const CompressedIndex<Index>& b,
                            const Executor& executor) {
  if (!IsValid(a) || !IsValid(b)) return -1;
  std::vector<Index> lengths(a.row_count);
  CountRowLengths(a, b, lengths.data(), executor);
  return std::accumulate(lengths.begin(), lengths.end(), int64_t{0});
}

template <class Index>
bool Solve(const SpgemmPatternProblem<Index>& problem, const Executor& executor) {
  const CompressedIndex<Index>&a = problem.a, &b = problem.b;
  const PatternBuffers<Index>& out = problem.out;
  if (!IsValid(a) || !IsValid(b)) return false;
  CountRowLengths(a, b, out.indptr + 1, executor);
  if (!AccumulateRowLengths(out)) return false;
  ForEachProductRow(a, b, executor, [&] {
    return [&, finder = ColumnFinder(a, b), set = ColumnSet(b.column_count),
            columns = std::make_unique_for_overwrite<uint32_t[]>(b.column_count + 1)](
               int64_t row) mutable {
      set.Insert(columns.get(), finder.template Find<true>(row, columns.get()));
      std::ranges::copy(set.Drain(), out.indices + out.indptr[row]);
    };
  });
  return true;
}

template <class Index>
bool Solve(const SpgemmValuesProblem<Index>& problem, const Executor& executor) {
  if (!IsValid(problem.a) || !IsValid(problem.b) || !IsValid(problem.c)) return false;
  DispatchArithmeticType(problem.dtype, [&]<class T>(T) { ComputeValues<T>(problem, executor); });
  return true;
}

template int64_t CountProductEntries(const CompressedIndex<int32_t>&,
                                     const CompressedIndex<int32_t>&, const Executor&);
template int64_t CountProductEntries(const CompressedIndex<int64_t>&,
                                     const CompressedIndex<int64_t>&, const Executor&);
template bool Solve(const SpgemmPatternProblem<int32_t>&, const Executor&);
template bool Solve(const SpgemmPatternProblem<int64_t>&, const Executor&);
template bool Solve(const SpgemmValuesProblem<int32_t>&, const Executor&);
template bool Solve(const SpgemmValuesProblem<int64_t>&, const Executor&);

}  // namespace jaxops::cpu
