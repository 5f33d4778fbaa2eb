// Random sparsity patterns, and corruption of their index arrays.
#pragma once

#include <algorithm>
#include <limits>
#include <numeric>
#include <vector>

#include "tests/cpu/array.h"
#include "xla_ffi/common/problem.h"

namespace jaxops::fuzz {

struct Entry {
  int64_t row, col, slot;
};

template <class Index>
struct OwnedIndex {
  int64_t row_count, column_count;
  std::vector<Index> indptr, indices, value_indices;

  CompressedIndex<Index> Get() const {
    const Index* slots = value_indices.empty() ? nullptr : value_indices.data();
    return {row_count, column_count, std::ssize(indices), indptr.data(), indices.data(), slots};
  }
};

// Which compressed index has the values in its own order.
enum class Layout { kByRow, kByColumn, kNeither };

struct Pattern {
  int64_t row_count, column_count, capacity;
  Layout layout;
  std::vector<Entry> entries;  // By slot.

  explicit Pattern(Random& random)
      : row_count(random.IsOneIn(2) ? random.NextSize(3000) : random.NextBelow(300)),
        column_count(random.IsOneIn(2) ? random.NextSize(3000) : random.NextBelow(300)),
        layout(Layout(random.NextBelow(3))) {
    if (row_count > 0 && column_count > 0) Fill(random);
    capacity = std::ssize(entries) + (random.IsOneIn(2) ? 0 : random.NextSize(100));
    std::vector<int64_t> slots(capacity);
    std::iota(slots.begin(), slots.end(), 0);
    if (layout == Layout::kByColumn) std::ranges::stable_sort(entries, {}, &Entry::col);
    if (layout == Layout::kNeither) std::ranges::shuffle(slots, random.engine());
    for (size_t e = 0; e < entries.size(); ++e) entries[e].slot = slots[e];
    std::ranges::sort(entries, {}, &Entry::slot);
  }

  template <class Index>
  OwnedIndex<Index> MakeIndex(bool by_column) const {
    const auto group = by_column ? &Entry::col : &Entry::row;
    OwnedIndex<Index> owned{
        by_column ? column_count : row_count, by_column ? row_count : column_count, {}, {}, {}};
    owned.indptr.resize(owned.row_count + 1);
    owned.indices.resize(capacity);
    owned.value_indices.resize(capacity);
    std::vector<Entry> sorted = entries;
    std::ranges::stable_sort(sorted, {}, group);
    std::vector<bool> is_stored(capacity);
    int64_t e = 0;
    for (const Entry& entry : sorted) {
      ++owned.indptr[entry.*group + 1];
      owned.indices[e] = by_column ? entry.row : entry.col;
      owned.value_indices[e++] = entry.slot;
      is_stored[entry.slot] = true;
    }
    for (int64_t slot = 0; slot < capacity; ++slot) {
      if (!is_stored[slot]) owned.value_indices[e++] = slot;
    }
    std::partial_sum(owned.indptr.begin(), owned.indptr.end(), owned.indptr.begin());
    if (layout == (by_column ? Layout::kByColumn : Layout::kByRow)) owned.value_indices.clear();
    return owned;
  }

 private:
  // Rows may be empty, longer than a block, near the diagonal, or identical to the previous row.
  void Fill(Random& random) {
    const int64_t max_row_length =
        1 + (random.IsOneIn(2) ? random.NextBelow(40'000) : random.NextSize(9000)) / row_count;
    const bool is_banded = random.IsOneIn(4), has_inodes = random.IsOneIn(4),
               has_hubs = random.IsOneIn(4);
    std::vector<int64_t> columns;
    for (int64_t row = 0; row < row_count; ++row) {
      if (!has_inodes || row % 3 == 0 || random.IsOneIn(20)) {
        columns.resize(random.NextBelow(
            1 + (has_hubs && random.IsOneIn(row_count) ? 15'000 : max_row_length)));
        for (int64_t& col : columns)
          col = (is_banded ? row + random.NextBelow(5) : random.NextBelow(column_count)) %
                column_count;
      }
      for (const int64_t col : columns) entries.push_back({row, col, 0});
    }
  }
};

// Overwrites a few elements with values outside [0, bound), or else one with a value inside.
template <class Index>
void CorruptIndices(Random& random, std::vector<Index>& array, int64_t bound, bool stays_in_range) {
  using Limits = std::numeric_limits<Index>;
  const int64_t size = std::ssize(array);
  if (size == 0 || (stays_in_range && bound == 0)) return;
  // For int64_t, the last one would be valid if it were truncated to 32 bits.
  const int64_t invalid_values[] = {
      -1, bound, bound + 1, Limits::min(), Limits::max(), Limits::max() / 2 + 1};
  for (int count = stays_in_range ? 1 : 1 + random.NextSize(8); count > 0; --count) {
    const int64_t position =
        random.IsOneIn(4) ? (size - 1) * random.NextBelow(2) : random.NextBelow(size);
    array[position] = stays_in_range ? random.NextBelow(bound)
                                     : invalid_values[random.NextBelow(std::size(invalid_values))];
  }
}

}  // namespace jaxops::fuzz
