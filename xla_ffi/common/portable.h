// Helpers for both host and device code.
#pragma once

#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#define JAXOPS_HOST_DEVICE __host__ __device__
#else
#define JAXOPS_HOST_DEVICE
#endif

namespace jaxops {

JAXOPS_HOST_DEVICE constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The start of part `part` when [0, total) is split into `part_count` nearly equal parts.
JAXOPS_HOST_DEVICE constexpr int64_t GetSplitPoint(int64_t total, int64_t part_count,
                                                   int64_t part) {
  return total / part_count * part + total % part_count * part / part_count;
}

// Returns the last i in [low, high] for which predicate(i) is true. predicate(low) is assumed and
// never evaluated. The result is in [low, high] even if the predicate is not monotonic.
template <class Int, class Predicate>
JAXOPS_HOST_DEVICE Int BinarySearchLast(std::type_identity_t<Int> low, Int high,
                                        const Predicate& predicate) {
  for (Int count = high - low + 1; count > 1; count -= count / 2) {
    low += predicate(low + count / 2) ? count / 2 : 0;
  }
  return low;
}

}  // namespace jaxops
