// Shuffles of any trivially copyable type. All lanes of the warp must call these together.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "xla_ffi/cuda/plan.h"

namespace jaxops::cuda {

inline constexpr unsigned kFullMask = 0xffffffff;

template <class T, class Shuffle>
__device__ T ShuffleWords(T value, const Shuffle& shuffle) {
  if constexpr (!std::is_empty_v<T>) {
    uint32_t words[CeilDiv(sizeof(T), sizeof(uint32_t))] = {};
    memcpy(words, &value, sizeof(T));
#pragma unroll
    for (uint32_t& word : words) word = shuffle(word);
    memcpy(&value, words, sizeof(T));
  }
  return value;
}

// The value in lane `source` of this subwarp of `lane_count` lanes.
template <class T>
__device__ T Broadcast(T value, int source, int lane_count) {
  return ShuffleWords(
      value, [=](uint32_t word) { return __shfl_sync(kFullMask, word, source, lane_count); });
}

// The value in the lane whose index is this one's XOR `mask`.
template <class T>
__device__ T ShuffleXor(T value, int mask) {
  return ShuffleWords(value, [=](uint32_t word) { return __shfl_xor_sync(kFullMask, word, mask); });
}

// Combines the values of a subwarp's lanes whose indices are equal modulo kStride.
template <int kStride = 1, class T, class Combine>
__device__ T AllReduce(T value, int lane_count, const Combine& combine) {
#pragma unroll
  for (int mask = kStride; mask < kWarpSize; mask *= 2) {
    if (mask < lane_count) value = combine(value, ShuffleXor(value, mask));
  }
  return value;
}

// Sums each of N terms over a subwarp, and returns sum `lane % N`. Each of the first rounds halves
// the terms that a lane holds, so this takes N - 1 + log2(lane_count / N) shuffles.
template <class T, int N>
__device__ T ReduceScatter(T (&terms)[N], int lane, int lane_count) {
#pragma unroll
  for (int half = N / 2; half > 0; half /= 2) {
    const bool is_upper = lane & half;
#pragma unroll
    for (int i = 0; i < half; ++i) {
      const T low = terms[i], high = terms[i + half];
      terms[i] = (is_upper ? high : low) + ShuffleXor(is_upper ? low : high, half);
    }
  }
  return AllReduce<N>(terms[0], lane_count, [](T a, T b) { return a + b; });
}

}  // namespace jaxops::cuda
