// Converts a block of entries to the one format that kernels accept, copying only where necessary.
// This keeps index types and value permutations out of simd/.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "xla_ffi/common/problem.h"
#include "xla_ffi/cpu/kernels.h"
#include "xla_ffi/cpu/plan/partition.h"
#include "xla_ffi/cpu/runtime/isa.h"

namespace jaxops::cpu {

inline constexpr int64_t kMaxElementBytes = GetByteWidth(DType::kC128);

struct IndexStaging {
  int32_t row_starts[kMaxBlockRows + 1];
  int32_t columns[kMaxBlockEntries + kMaxPrefetchDistance];
  int32_t value_indices[kMaxBlockEntries + IndexedValues::kPrefetchDistance];
};

// Whether all of `count` indices lie in [0, bound).
template <class Index>
bool AreAllInRange(const Index* indices, int64_t count, int64_t bound) {
  if constexpr (std::is_same_v<Index, int32_t>) {
    return count == 0 || GetKernels(DType::kS32).find_max_index(indices, count) < bound;
  } else {
    // The sign bit marks an index that is negative or too large.
    uint64_t signs = 0;
    for (int64_t i = 0; i < count; ++i) signs |= indices[i] | (bound - 1 - uint64_t(indices[i]));
    return signs >> 63 == 0;
  }
}

// Returns a block's part of `indices` as int32_t. Kernels bounds-check those, so only int64_t
// indices are checked here, before they are truncated.
template <class Index>
const int32_t* NarrowToInt32(const Index* indices, const Block& block, int64_t prefetch_distance,
                             int64_t bound, int32_t* buffer) {
  if constexpr (std::is_same_v<Index, int32_t>) {
    return indices + block.first_entry;
  } else {
    if (!AreAllInRange(indices + block.first_entry, block.entry_count, bound)) ThrowInvalidIndex();
    std::copy_n(indices + block.first_entry, block.entry_count + prefetch_distance, buffer);
    return buffer;
  }
}

// Returns a Strip for `block` with only its sparse fields set.
template <class Index>
Strip StageIndices(const CompressedIndex<Index>& index, const Block& block,
                   int64_t prefetch_distance, IndexStaging& buffers) {
  if (block.first_entry + block.entry_count + prefetch_distance > index.capacity) {
    prefetch_distance = 0;
  }
  const int32_t* columns =
      NarrowToInt32(index.indices, block, prefetch_distance, index.column_count, buffers.columns);
  Strip strip{
      block.row_count, buffers.row_starts, columns, prefetch_distance, index.column_count, {}, 0};
  if constexpr (std::is_same_v<Index, int32_t>) {
    if (!block.is_row_segment) strip.row_starts = index.indptr + block.first_row;
  } else {
    const Index* indptr = index.indptr + block.first_row;
    for (int64_t r = 1; r < block.row_count; ++r) {
      buffers.row_starts[r] = indptr[r] - block.first_entry;
    }
  }
  buffers.row_starts[0] = 0;
  buffers.row_starts[block.row_count] = block.entry_count;
  return strip;
}

// Returns the block's value indices. `index` must have them, and a capacity of at most
// kMaxDimension.
template <class Index>
const int32_t* StageValueIndices(const CompressedIndex<Index>& index, const Block& block,
                                 IndexStaging& buffers) {
  int32_t* const value_indices = buffers.value_indices;
  if (block.first_entry + block.entry_count + IndexedValues::kPrefetchDistance <= index.capacity) {
    return NarrowToInt32(index.value_indices, block, IndexedValues::kPrefetchDistance,
                         index.capacity, value_indices);
  }
  std::memmove(value_indices,
               NarrowToInt32(index.value_indices, block, 0, index.capacity, value_indices),
               block.entry_count * sizeof(int32_t));
  std::fill_n(value_indices + block.entry_count, IndexedValues::kPrefetchDistance, 0);
  return value_indices;
}

// Calls copy(size, e, slot) for `count` entries from `first` on, with the element size as a
// compile-time constant. Returns false on an invalid value index.
template <class Index, class Copy>
bool ForEachSlot(const CompressedIndex<Index>& index, int64_t first, int64_t count, DType type,
                 Copy copy) {
  const Index* value_indices = index.value_indices + first;
  if (!AreAllInRange(value_indices, count, index.capacity)) return false;
  // Arguments are passed by value, since each store through std::byte* would force a reload of
  // captured ones.
  const auto run = [](auto size, const Index* slots, int64_t length, Copy copy_element) {
    constexpr int64_t kGroupSize = 8;
    int64_t e = 0;
    for (; e + kGroupSize <= length; e += kGroupSize) {
      // The next block's value indices, which AreAllInRange reads all at once.
      const uintptr_t next_block =
          reinterpret_cast<uintptr_t>(slots + e) + sizeof(Index[kMaxBlockEntries]);
      __builtin_prefetch(reinterpret_cast<const void*>(next_block));
      for (int64_t i = e; i < e + kGroupSize; ++i) copy_element(size, i, slots[i]);
    }
    for (; e < length; ++e) copy_element(size, e, slots[e]);
  };
  DispatchByteWidth(type, [&](auto size) { run(size, value_indices, count, copy); });
  return true;
}

// to[e] = slots[value_indices[first + e]]
template <class Index>
bool GatherValues(const CompressedIndex<Index>& index, int64_t first, int64_t count, DType type,
                  const std::byte* slots, std::byte* to) {
  return ForEachSlot(index, first, count, type, [=](auto size, int64_t e, int64_t slot) {
    std::memcpy(to + e * size, slots + slot * size, size);
  });
}

// slots[value_indices[first + e]] = from[e]
template <class Index>
bool ScatterValues(const CompressedIndex<Index>& index, int64_t first, int64_t count, DType type,
                   const std::byte* from, std::byte* slots) {
  return ForEachSlot(index, first, count, type, [=](auto size, int64_t e, int64_t slot) {
    std::memcpy(slots + slot * size, from + e * size, size);
  });
}

// Zeroes the slots of the entries from `first` on. Returns false on an invalid value index.
template <class Index>
bool ZeroSlotsFrom(const CompressedIndex<Index>& index, int64_t first, DType dtype,
                   std::byte* out) {
  const int64_t count = index.capacity - first;
  if (index.value_indices) {
    return ForEachSlot(index, first, count, dtype, [out](auto size, int64_t, int64_t slot) {
      std::memset(out + slot * size, 0, size);
    });
  }
  std::fill_n(out + first * GetByteWidth(dtype), count * GetByteWidth(dtype), std::byte{0});
  return true;
}

}  // namespace jaxops::cpu
