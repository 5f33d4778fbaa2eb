// Copies rows of a pattern. It reads and validates only those, so its time does not depend on the
// size of the source.
#include <algorithm>

#include "xla_ffi/cpu/drivers/row_builder.h"

namespace jaxops::cpu {

template <class Index>
bool Solve(const SelectRowsProblem<Index>& problem, const Executor& executor) {
  constexpr int64_t kCostPerEntry = 2;
  const auto& [a, rows, out, source_slots] = problem;
  if (!HasValidIndptrEnds(a) || !AreInRange(rows, out.row_count, a.row_count)) return false;
  for (int64_t row = 0; row < out.row_count; ++row) {
    if (!HasValidRows(a, rows[row], rows[row] + 1)) return false;
    out.indptr[row + 1] = a.indptr[rows[row] + 1] - a.indptr[rows[row]];
  }
  if (!AccumulateRowLengths(out)) return false;

  const auto count_entries_before = [&](int64_t row) { return problem.out.indptr[row]; };
  ForEachRow(executor, out.row_count, count_entries_before, kCostPerEntry, [&] {
    return [p = problem](int64_t row) {
      const Index begin = p.out.indptr[row], length = p.out.indptr[row + 1] - begin;
      const Index source = p.a.indptr[p.rows[row]];
      for (Index i = 0; i < length; ++i) {
        p.out.indices[begin + i] = p.a.indices[source + i];
        p.source_slots[begin + i] = p.a.value_indices ? p.a.value_indices[source + i] : source + i;
      }
    };
  });
  const int64_t nnz = out.indptr[out.row_count];
  std::fill(source_slots + nnz, source_slots + out.capacity, a.capacity);
  return AreInRange(out.indices, nnz, a.column_count) &&
         (!a.value_indices || AreInRange(source_slots, nnz, a.capacity));
}

template bool Solve(const SelectRowsProblem<int32_t>&, const Executor&);
template bool Solve(const SelectRowsProblem<int64_t>&, const Executor&);

}  // namespace jaxops::cpu
