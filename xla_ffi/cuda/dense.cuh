// Dense operands, read V elements at a time.
#pragma once

#include <cstdint>

#include "xla_ffi/cuda/batch.cuh"
#include "xla_ffi/cuda/element.cuh"

namespace jaxops::cuda {

// A row-major matrix whose rows hold whole vectors. It is read once for each entry.
template <class T, int V>
struct GatheredMatrix {
  BatchedPointer<const std::byte> data;
  uint32_t row_bytes;

  GatheredMatrix(const BatchSlice& slice, const BatchedBuffer& buffer, int64_t width)
      : data(slice.Select<const std::byte>(buffer)), row_bytes(CeilDiv(width, V) * V * sizeof(T)) {}

  __device__ AlignedVector<T, V> Load(uint32_t row, uint32_t vector_index, bool is_active) const {
    const std::byte* const first_row =
        MaterializeAddress(data.Get() + vector_index * sizeof(AlignedVector<T, V>));
    return LoadReadOnly(
        reinterpret_cast<const AlignedVector<T, V>*>(first_row + uint64_t{row} * row_bytes),
        is_active);
  }
};

// Addresses a row-major matrix of any width, which is accessed once for each segment. Elements past
// the end of a row read as zero, and are not written.
template <int V>
struct RowLayout {
  uint32_t width;

  template <class T>
  __device__ AlignedVector<T, V> Load(const T* matrix, uint32_t row, uint32_t vector_index) const {
    const uint32_t column = vector_index * V;
    const T* const source = matrix + uint64_t{row} * width + column;
    AlignedVector<T, V> vector = {};
    if (width % V == 0) {
      if (column < width) vector = *reinterpret_cast<const AlignedVector<T, V>*>(source);
    } else {
#pragma unroll
      for (int i = 0; i < V; ++i) {
        if (column + i < width) vector[i] = source[i];
      }
    }
    return vector;
  }

  // The vector must start within the row.
  template <class T>
  __device__ void Store(T* matrix, uint32_t row, uint32_t vector_index,
                        const AlignedVector<T, V>& vector) const {
    const uint32_t column = vector_index * V;
    T* const target = matrix + uint64_t{row} * width + column;
    if (width % V == 0) {
      return StoreStreaming(reinterpret_cast<AlignedVector<T, V>*>(target), vector);
    }
#pragma unroll
    for (int i = 0; i < V; ++i) {
      if (column + i < width) target[i] = vector[i];
    }
  }
};

}  // namespace jaxops::cuda
