// Builds compressed indices with a stable counting sort, in linear time.
#include <algorithm>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>

#include "xla_ffi/cpu/operations.h"
#include "xla_ffi/cpu/plan/partition.h"

namespace jaxops::cpu {
namespace {

constexpr int64_t kCostPerSlot = 4;

// In slots. Without the prefetch, each store of an unordered pattern waits for its cache line.
constexpr int64_t kPrefetchDistance = 16;

// Sorts `capacity` slots into `group_count` groups, followed by the padding.
//
// get_group(slot) returns a slot's group, `group_count` for padding, or -1 for an invalid index.
// for_each_minor_index(begin, end, f) calls f(slot, minor_index) with the value to store in
// `indices` for each slot.
template <class Index, class GetGroup, class ForEachMinorIndex>
bool CountingSort(int64_t group_count, int64_t capacity, const GetGroup& get_group,
                  const ForEachMinorIndex& for_each_minor_index,
                  const CompressedIndexBuffers<Index>& out, const Executor& executor) {
  // Each part of the slots has its own counters, at most `capacity` in total.
  const int64_t cost = kCostPerSlot * capacity;
  const int64_t part_count =
      CountWorkers(executor.thread_count, capacity / (group_count + 1), cost);
  std::vector<std::vector<Index>> cursors(part_count);

  const bool is_valid = ParallelFor(executor, part_count, cost, [&](int64_t part) {
    cursors[part].resize(group_count + 1);
    Index* counts = cursors[part].data();
    const int64_t end = GetSplitPoint(capacity, part_count, part + 1);
    for (int64_t slot = GetSplitPoint(capacity, part_count, part); slot < end; ++slot) {
      const int64_t group = get_group(slot);
      if (group < 0) return false;
      ++counts[group];
    }
    return true;
  });
  if (!is_valid) return false;

  Index position = 0;
  for (int64_t group = 0; group <= group_count; ++group) {
    out.indptr[group] = position;
    for (auto& cursor : cursors) position += std::exchange(cursor[group], position);
  }

  return ParallelFor(executor, part_count, cost, [&](int64_t part) {
    for_each_minor_index(GetSplitPoint(capacity, part_count, part),
                         GetSplitPoint(capacity, part_count, part + 1),
                         [=, cursor = cursors[part].data()](int64_t slot, Index minor_index) {
                           if (slot + kPrefetchDistance < capacity) {
                             const Index next_entry = cursor[get_group(slot + kPrefetchDistance)];
                             __builtin_prefetch(out.indices + next_entry, /*rw=*/1);
                             __builtin_prefetch(out.value_indices + next_entry, /*rw=*/1);
                           }
                           const int64_t group = get_group(slot);
                           const Index entry = cursor[group]++;
                           out.indices[entry] = group < group_count ? minor_index : 0;
                           out.value_indices[entry] = slot;
                         });
    return true;
  });
}

template <class Index>
bool IsInRange(Index index, int64_t bound) {
  return static_cast<uint64_t>(index) < static_cast<uint64_t>(bound);
}

}  // namespace

template <class Index>
bool Compress(const Coordinates<Index>& coordinates, const CompressedIndexBuffers<Index>& out,
              const Executor& executor) {
  const auto get_group = [coo = coordinates](int64_t slot) -> int64_t {
    if (!coo.mask[slot]) return coo.row_count;
    return IsInRange(coo.row[slot], coo.row_count) && IsInRange(coo.col[slot], coo.column_count)
               ? coo.row[slot]
               : -1;
  };
  const auto for_each_minor_index = [col = coordinates.col](int64_t begin, int64_t end,
                                                            const auto& f) {
    for (int64_t slot = begin; slot < end; ++slot) f(slot, col[slot]);
  };
  return CountingSort(coordinates.row_count, coordinates.capacity, get_group, for_each_minor_index,
                      out, executor);
}

template <class Index>
bool Transpose(const CompressedIndex<Index>& index, const CompressedIndexBuffers<Index>& out,
               const Executor& executor) {
  if (!HasValidIndptrEnds(index) || !HasValidRows(index, 0, index.row_count)) return false;
  const auto get_group = [index](int64_t slot) -> int64_t {
    return IsInRange(index.indices[slot], index.column_count) ? index.indices[slot] : -1;
  };
  const auto for_each_minor_index = [&](int64_t slot, int64_t end, const auto& f) {
    int64_t row =
        BinarySearchLast(0, index.row_count, [&](int64_t r) { return index.indptr[r] <= slot; });
    for (; slot < end; ++row) {
      const int64_t stop = std::min<int64_t>(index.indptr[row + 1], end);
      for (; slot < stop; ++slot) f(slot, row);
    }
  };
  // The padding comes last already, so it needs no sort.
  const int64_t nnz = index.nnz();
  std::fill(out.indices + nnz, out.indices + index.capacity, 0);
  std::iota(out.value_indices + nnz, out.value_indices + index.capacity, Index(nnz));
  return CountingSort(index.column_count, nnz, get_group, for_each_minor_index, out, executor);
}

template bool Compress(const Coordinates<int32_t>&, const CompressedIndexBuffers<int32_t>&,
                       const Executor&);
template bool Compress(const Coordinates<int64_t>&, const CompressedIndexBuffers<int64_t>&,
                       const Executor&);
template bool Transpose(const CompressedIndex<int32_t>&, const CompressedIndexBuffers<int32_t>&,
                        const Executor&);
template bool Transpose(const CompressedIndex<int64_t>&, const CompressedIndexBuffers<int64_t>&,
                        const Executor&);

}  // namespace jaxops::cpu
