// The cotangents of a max or a min. Each output element came from one entry, so the cost is one
// scalar update per output element, independent of nnz.
#include <algorithm>

#include "xla_ffi/cpu/operations.h"
#include "xla_ffi/cpu/plan/partition.h"
#include "xla_ffi/cpu/runtime/memory.h"

namespace jaxops::cpu {
namespace {

constexpr int64_t kCostPerArgIndex = 4;

struct Range {
  int64_t begin, end;

  static Range GetPart(int64_t total, int64_t part_count, int64_t part) {
    return {GetSplitPoint(total, part_count, part), GetSplitPoint(total, part_count, part + 1)};
  }
};

// Calls update(cotangent, slot, offset in b) for the arg entry of each element in a block of the
// output.
template <class T, class Index, class Update>
bool ForEachArgEntry(const ArgCotangentProblem<Index> problem, Range rows, Range columns,
                     const Update update) {
  const CompressedIndex<Index>& index = problem.csr_index;
  for (int64_t r = rows.begin; r < rows.end; ++r) {
    const int64_t first = index.indptr[r];
    const uint64_t length = index.indptr[r + 1] - first;
    const int32_t* const arg_indices = problem.arg_indices + r * problem.width;
    const T* const cotangent = reinterpret_cast<const T*>(problem.cotangent) + r * problem.width;
    for (int64_t i = columns.begin; length > 0 && i < columns.end; ++i) {
      const int64_t entry = int64_t{arg_indices[i]} - 1;
      if (uint64_t(entry - first) >= length) {
        if (arg_indices[i] == 0) continue;
        return false;
      }
      const uint64_t column = index.indices[entry];
      const uint64_t slot = index.value_indices ? index.value_indices[entry] : entry;
      if (column >= uint64_t(index.column_count) || slot >= uint64_t(index.capacity)) return false;
      update(cotangent[i], slot, column * problem.width + i);
    }
  }
  return true;
}

// Each sum belongs to one task and has a fixed order, for any number of tasks. Tasks are ranges of
// rows for the values, and ranges of whole cache lines of columns for b.
template <class T, class Index>
bool ScatterTyped(const ArgCotangentProblem<Index>& problem, const Executor& executor) {
  const CompressedIndex<Index>& index = problem.csr_index;
  const auto* const other = reinterpret_cast<const T*>(problem.other);
  auto* const out = reinterpret_cast<T*>(problem.out);
  const int64_t size = problem.of_values ? index.capacity : index.column_count * problem.width;
  const int64_t clear_cost = size * sizeof(T) / kCopyBytesPerCostUnit,
                clear_task_count = CountChunks(clear_cost);
  ParallelFor(executor, clear_task_count, clear_cost, [&](int64_t task) {
    const auto [begin, end] = Range::GetPart(size, clear_task_count, task);
    std::fill(out + begin, out + end, 0);
    return true;
  });

  const int64_t cost = kCostPerArgIndex * index.row_count * problem.width;
  if (problem.of_values) {
    const int64_t chunk_count = CountChunks(cost);
    return ParallelFor(executor, chunk_count, cost, [&](int64_t chunk) {
      return ForEachArgEntry<T>(problem, Range::GetPart(index.row_count, chunk_count, chunk),
                                {0, problem.width}, [=](T cotangent, int64_t slot, int64_t offset) {
                                  out[slot] += cotangent * other[offset];
                                });
    });
  }
  constexpr int64_t kElementsPerLine = kCacheLineBytes / sizeof(T);
  const int64_t line_count = CeilDiv(problem.width, kElementsPerLine);
  const int64_t strip_count = CountWorkers(executor.thread_count, line_count, cost);
  return ParallelFor(executor, strip_count, cost, [&](int64_t strip) {
    const auto [begin, end] = Range::GetPart(line_count, strip_count, strip);
    return ForEachArgEntry<T>(
        problem, {0, index.row_count},
        {begin * kElementsPerLine, std::min(end * kElementsPerLine, problem.width)},
        [=](T cotangent, int64_t slot, int64_t offset) { out[offset] += cotangent * other[slot]; });
  });
}

}  // namespace

template <class Index>
bool ScatterArgCotangent(const ArgCotangentProblem<Index>& problem, const Executor& executor) {
  if (!HasValidIndptrEnds(problem.csr_index) ||
      !HasValidRows(problem.csr_index, 0, problem.csr_index.row_count))
    return false;
  return problem.dtype == DType::kF64 ? ScatterTyped<double>(problem, executor)
                                      : ScatterTyped<float>(problem, executor);
}

template bool ScatterArgCotangent(const ArgCotangentProblem<int32_t>&, const Executor&);
template bool ScatterArgCotangent(const ArgCotangentProblem<int64_t>&, const Executor&);

}  // namespace jaxops::cpu
