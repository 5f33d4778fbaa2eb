// Compiler vector types for the instruction set being built.
//
// Everything in simd/ is in a namespace named after the instruction set, and must call no inline
// function from outside it: the linker keeps one copy of such a function, possibly the AVX-512 one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#define JAXOPS_INLINE inline __attribute__((always_inline))
#define JAXOPS_LAMBDA __attribute__((always_inline))

namespace jaxops::cpu::JAXOPS_ISA {

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32;
#else
inline constexpr int kVectorBytes = 16;
#endif

// The number of registers for accumulators. At least 8 are needed to hide the FMA latency, and more
// cover a wider row in one pass.
#if defined(__AVX512F__) || defined(__aarch64__)
inline constexpr int kAccumulatorRegisters = 16;
#elif defined(__AVX2__)
inline constexpr int kAccumulatorRegisters = 13;
#else
inline constexpr int kAccumulatorRegisters = 8;
#endif

// All registers except those that one loop iteration needs for its operands.
inline constexpr int kAvailableRegisters = kAccumulatorRegisters == 16 ? 26 : 12;

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};

// Compilers move one-lane vectors through memory, so those are plain scalars.
template <class T>
struct VectorOf<T, 1> {
  using type = T;
};

template <class T, int N>
using Vector = typename VectorOf<T, N>::type;

template <int I>
using Int = std::integral_constant<int, I>;

template <class Sequence>
struct Unroller;

template <int... I>
struct Unroller<std::integer_sequence<int, I...>> {
  template <class F>
  JAXOPS_INLINE void operator()(const F& f) const {
    (f(Int<I>()), ...);
  }
};

// Unroll<N>(f) calls f(Int<0>) to f(Int<N - 1>). Arrays that are indexed only by constants stay in
// registers. It is an object because a wrapper function would increase the build time.
template <int N>
inline constexpr Unroller<std::make_integer_sequence<int, N>> Unroll;

template <class V>
JAXOPS_INLINE V LoadRaw(const std::byte* from) {
  V vector;
  __builtin_memcpy(&vector, from, sizeof(V));
  return vector;
}

template <class V>
JAXOPS_INLINE void StoreRaw(std::byte* to, V vector) {
  __builtin_memcpy(to, &vector, sizeof(V));
}

// Keeps a loaded vector in a register. GCC would otherwise reload it for each use.
template <class V>
JAXOPS_INLINE V PinToRegister(V vector) {
#if defined(__x86_64__)
  if constexpr (sizeof(V) >= 16) asm("" : "+v"(vector));
#endif
  return vector;
}

template <class To, int N, class From>
JAXOPS_INLINE Vector<To, N> Convert(From from) {
  if constexpr (N == 1) {
    return static_cast<To>(from);
  } else {
    return __builtin_convertvector(from, Vector<To, N>);
  }
}

// The vector whose lane i is f(i).
template <class T, int N, class F>
JAXOPS_INLINE Vector<T, N> GenerateVector(const F& f) {
  return [&]<int... I>(std::integer_sequence<int, I...>) JAXOPS_LAMBDA {
    return Vector<T, N>{static_cast<T>(f(I))...};
  }(std::make_integer_sequence<int, N>());
}

template <int N, class V>
JAXOPS_INLINE auto ExtractLane(V v, [[maybe_unused]] int lane) {
  if constexpr (N == 1) {
    return v;
  } else {
    return v[lane];
  }
}

// The integer type for the indices and masks of lanes of T.
template <class T>
using LaneIndex = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;

template <class T, int N>
JAXOPS_INLINE Vector<LaneIndex<T>, N> MakeLaneIndices() {
  return GenerateVector<LaneIndex<T>, N>([](int i) { return i; });
}

// Exchanges the lanes whose indices differ in the bit kBit.
template <int N, int kBit, class V>
JAXOPS_INLINE V SwapLanes(V v) {
  return [&]<int... I>(std::integer_sequence<int, I...>) JAXOPS_LAMBDA {
    return __builtin_shufflevector(v, v, (I ^ kBit)...);
  }(std::make_integer_sequence<int, N>());
}

// Exchanges the real and imaginary parts of interleaved complex numbers.
template <int N, class V>
JAXOPS_INLINE V SwapPairs(V v) {
  return SwapLanes<N, 1>(v);
}

// Within each span of kSpan lanes: the sums of adjacent units of a, followed by those of b. A unit
// is kUnit lanes.
template <int N, int kSpan, int kUnit, class V>
JAXOPS_INLINE V AddPairs(V a, V b) {
  constexpr auto get_source_lane = [](int lane) {
    const int source = lane % kSpan / kUnit * 2 * kUnit + lane % kUnit;
    return lane / kSpan * kSpan + source % kSpan + (source < kSpan ? 0 : N);
  };
  return [&]<int... I>(std::integer_sequence<int, I...>) JAXOPS_LAMBDA {
    return __builtin_shufflevector(a, b, get_source_lane(I)...) +
           __builtin_shufflevector(a, b, (get_source_lane(I) + kUnit)...);
  }(std::make_integer_sequence<int, N>());
}

// Calls f(Int<N>) for the largest power of two N in [Min, Max] that is at most `count`.
template <int Min, int Max, class F>
JAXOPS_INLINE auto DispatchLaneCount(int64_t count, const F& f) {
  if constexpr (Max > Min) {
    if (count < Max) return DispatchLaneCount<Min, Max / 2>(count, f);
  }
  return f(Int<Max>());
}

// Covers [first, count) exactly once with calls f(Int<N>, start), the widest vectors first.
template <int Min, int Max, class F>
JAXOPS_INLINE void ForEachVector(int64_t count, const F& f, int64_t first = 0) {
  for (; first + Max <= count; first += Max) f(Int<Max>(), first);
  if constexpr (Max > Min) {
    if (first < count) ForEachVector<Min, Max / 2>(count, f, first);
  }
}

}  // namespace jaxops::cpu::JAXOPS_ISA
