// Horizontal sums of several vectors at once.
#pragma once

#include "xla_ffi/cpu/simd/vector.h"

namespace jaxops::cpu::JAXOPS_ISA {

// The number of lanes of V in 128 bits, within which shuffles are cheapest. V has N lanes.
template <class V, int N>
inline constexpr int kLanesPer128Bits = sizeof(V) < 16 ? N : 16 * N / sizeof(V);

// Reduces each of kCount vectors to one unit of kUnit lanes, and returns the units in one vector.
template <int N, int kUnit = 1, int kCount = N / kUnit, class V>
JAXOPS_INLINE V ComputeHorizontalSums(const V* partials) {
  if constexpr (kCount == 1) {
    return *partials;
  } else {
    constexpr int kShuffleLanes = kLanesPer128Bits<V, N>;
    const V low = ComputeHorizontalSums<N, kUnit, kCount / 2>(partials);
    const V high = ComputeHorizontalSums<N, kUnit, kCount / 2>(partials + kCount / 2);
    if constexpr (kCount * kUnit <= kShuffleLanes) {
      return AddPairs<N, kShuffleLanes, kUnit>(low, high);
    } else {
      return AddPairs<N, N, kShuffleLanes>(low, high);
    }
  }
}

// Adds a vector's halves until kLanes lanes are left.
template <int N, int kLanes, class V>
JAXOPS_INLINE auto FoldHalves(V v) {
  if constexpr (N == kLanes) {
    return v;
  } else if constexpr (N == 2) {
    return v[0] + v[1];
  } else {
    return [&]<int... I>(std::integer_sequence<int, I...>) JAXOPS_LAMBDA {
      return FoldHalves<N / 2, kLanes>(__builtin_shufflevector(v, v, I...) +
                                       __builtin_shufflevector(v, v, (I + N / 2)...));
    }(std::make_integer_sequence<int, N / 2>());
  }
}

// Returns the horizontal sums of kCount vectors, as a vector of kCount lanes and at most 16 bytes.
template <int N, class V, int kCount>
JAXOPS_INLINE auto ComputeCompactHorizontalSums(const V (&partials)[kCount]) {
  if constexpr (N == 1) {
    return GenerateVector<V, kCount>([&](int i) JAXOPS_LAMBDA { return partials[i]; });
  } else if constexpr (kCount == kLanesPer128Bits<V, N>) {
    return FoldHalves<N, kCount>(ComputeHorizontalSums<N, 1, kCount>(partials));
  } else {
    decltype(FoldHalves<N, kCount>(V{})) folded[kCount];
    Unroll<kCount>([&](auto i) JAXOPS_LAMBDA { folded[i] = FoldHalves<N, kCount>(partials[i]); });
    return ComputeHorizontalSums<kCount>(folded);
  }
}

// Stores the horizontal sums of `count` vectors. `partials` must be padded to a complete last
// group.
template <int N, int kUnit = 1, class V>
[[gnu::noinline]] void StoreHorizontalSums(V* partials, int64_t count, std::byte* out) {
  constexpr int kGroupSize = N / kUnit;
  for (; count >= kGroupSize; count -= kGroupSize, partials += kGroupSize, out += sizeof(V)) {
    StoreRaw(out, ComputeHorizontalSums<N, kUnit>(partials));
  }
  if (count == 0) return;
  for (int64_t i = count; i < kGroupSize; ++i) partials[i] = V{};
  const V remainder = ComputeHorizontalSums<N, kUnit>(partials);
  __builtin_memcpy(out, &remainder, count * sizeof(V) / kGroupSize);
}

}  // namespace jaxops::cpu::JAXOPS_ISA
