// Reads the entries of a compressed index for the inner loops. Every check is a comparison that
// predicates a later load, so there is no branch or side effect to keep loads from overlapping.
//
// Offset is the type of an entry's index and slot. uint32_t needs int32 arrays. uint64_t takes
// either index type, and reads an int64 as two words.
#pragma once

#include <cstdint>

#include "xla_ffi/cuda/batch.cuh"
#include "xla_ffi/cuda/element.cuh"

namespace jaxops::cuda {

// Above every valid column.
inline constexpr uint32_t kNoColumn = 0xffffffff;

template <class Offset>
struct Entry {
  Offset slot;
  bool has_slot;  // False past the end of the segment, and for an invalid slot.
  // Separate until the column is needed, so that no instruction stalls on a prefetched entry.
  uint32_t column_low, column_high;

  __device__ uint32_t GetColumn() const { return column_high == 0 ? column_low : kNoColumn; }
};

struct Pattern {
  BatchedPointer<const uint32_t> indices, value_indices;
  uint64_t capacity;
  uint32_t column_count;
  bool has_value_indices, is_int64;

  Pattern(const IndexedCall& call, const BatchSlice& slice)
      : indices(slice.Select<const uint32_t>(call.csr_index.indices)),
        value_indices(slice.Select<const uint32_t>(call.csr_index.value_indices)),
        capacity(call.capacity),
        column_count(call.column_count),
        has_value_indices(call.csr_index.value_indices.data),
        is_int64(call.index_dtype == DType::kS64) {}

  // Unchecked. A negative slot becomes one that exceeds the capacity.
  template <class Offset>
  __device__ Offset LoadSlot(Offset index, bool is_active = true) const {
    const uint32_t* const words = value_indices.Get() + (index << IsInt64<Offset>());
    const uint64_t low = LoadReadOnly(words, is_active && has_value_indices, uint32_t(index));
    if constexpr (sizeof(Offset) == sizeof(uint32_t)) return low;
    const uint32_t fallback = has_value_indices ? 0 : uint64_t{index} >> 32;
    const uint64_t high =
        LoadReadOnly(words + 1, is_active && has_value_indices && is_int64, fallback);
    return high << 32 | low;
  }

  // `slot` is from LoadSlot. An entry without a valid one has kNoColumn.
  template <class Offset>
  __device__ Entry<Offset> LoadEntry(Offset index, Offset slot, bool is_active) const {
    const bool has_slot = is_active && slot < Offset(capacity);
    const uint32_t* const words = indices.Get() + (index << IsInt64<Offset>());
    return {slot, has_slot, LoadReadOnly(words, has_slot, kNoColumn),
            LoadReadOnly(words + 1, has_slot && IsInt64<Offset>())};
  }

 private:
  template <class Offset>
  __device__ bool IsInt64() const {
    return sizeof(Offset) == sizeof(int64_t) && is_int64;
  }
};

// An array with an element for each slot.
template <class T>
struct SlotArray {
  BatchedPointer<const T> data;

  __device__ T Load(const auto& entry) const {
    return LoadReadOnly(data.Get() + entry.slot, entry.has_slot);
  }
};

}  // namespace jaxops::cuda
