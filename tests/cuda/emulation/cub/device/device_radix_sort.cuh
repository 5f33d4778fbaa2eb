// The contract of CUB's sort: stable, on the given bits, and into either buffer.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <numeric>
#include <vector>

namespace cub {

template <class T>
struct DoubleBuffer {
  T *current, *alternate;

  T* Current() { return current; }
};

struct DeviceRadixSort {
  template <class T>
  static cudaError_t SortPairs(void* temporary, size_t& bytes, DoubleBuffer<T>& keys,
                               DoubleBuffer<T>& values, int64_t count, int first_bit, int end_bit,
                               cudaStream_t) {
    std::memset(temporary, 0xab, bytes);
    const auto digits = [&](int64_t i) { return keys.current[i] % (1ull << end_bit) >> first_bit; };
    std::vector<int64_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, digits);
    for (DoubleBuffer<T>* buffer : {&keys, &values}) {
      for (int64_t i = 0; i < count; ++i) buffer->alternate[i] = buffer->current[order[i]];
      std::swap(buffer->current, buffer->alternate);
    }
    return cudaSuccess;
  }
};

}  // namespace cub
