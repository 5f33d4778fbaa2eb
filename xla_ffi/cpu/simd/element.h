// Loads each dtype into accumulator vectors and stores it back. A complex element is two real
// lanes.
#pragma once

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include "xla_ffi/cpu/simd/vector.h"

namespace jaxops::cpu::JAXOPS_ISA {

template <class StoredType, class SumType, int Parts>
struct ElementTraits {
  using Stored = StoredType;
  using Sum = SumType;
  static constexpr int kParts = Parts;
  static constexpr int kLanes = kVectorBytes / sizeof(Sum);
  static constexpr int64_t kStoredBytes = sizeof(Stored);
  static constexpr int64_t kSumBytes = sizeof(Sum);
};

// An element type that needs no conversion. Integers use an unsigned T, so that overflow wraps as
// in XLA.
template <class T, int Parts = 1>
struct NativeElement : ElementTraits<T, T, Parts> {
  template <int N>
  static JAXOPS_INLINE Vector<T, N> Load(const std::byte* from) {
    return LoadRaw<Vector<T, N>>(from);
  }

  template <int N>
  static JAXOPS_INLINE void Store(std::byte* to, Vector<T, N> sums) {
    StoreRaw(to, sums);
  }
};

template <int N>
using Bits = Vector<uint32_t, N>;

template <int N>
using Floats = Vector<float, N>;

template <int N>
JAXOPS_INLINE Bits<N> LoadHalfBits(const std::byte* from) {
  // GCC would convert each half of the vector separately and concatenate them.
#if defined(__AVX512F__)
  if constexpr (N == 16) {
    return (Bits<N>)_mm512_maskz_cvtepu16_epi32(0xffff, LoadRaw<__m256i>(from));
  }
#endif
#if defined(__AVX2__)
  if constexpr (N == 8) return (Bits<N>)_mm256_cvtepu16_epi32(LoadRaw<__m128i>(from));
#endif
  return Convert<uint32_t, N>(LoadRaw<Vector<uint16_t, N>>(from));
}

struct BFloat16 : ElementTraits<uint16_t, float, 1> {
  template <int N>
  static JAXOPS_INLINE Floats<N> Load(const std::byte* from) {
    return __builtin_bit_cast(Floats<N>, LoadHalfBits<N>(from) << 16);
  }

  template <int N>
  static JAXOPS_INLINE void Store(std::byte* to, Floats<N> sums) {
    const auto bits = __builtin_bit_cast(Bits<N>, sums);
    const Bits<N> nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    const Bits<N> quiet_nan = bits >> 16 | 0x40;
    StoreRaw(to, Convert<uint16_t, N>(sums == sums ? nearest_even : quiet_nan));
  }
};

// The portable conversions never form a float32 subnormal, which XLA's threads flush to zero.
struct Float16 : ElementTraits<uint16_t, float, 1> {
  static constexpr uint32_t kRebias = (127 - 15) << 23;

  template <int N>
  static JAXOPS_INLINE Floats<N> Load(const std::byte* from) {
#if defined(__AVX512F__)
    if constexpr (N == 16) return _mm512_maskz_cvtph_ps(0xffff, LoadRaw<__m256i>(from));
#endif
#if defined(__F16C__)
    if constexpr (N <= 8) {
      __m128i halves{};
      __builtin_memcpy(&halves, from, 2 * N);
      const __m256 floats = _mm256_cvtph_ps(halves);
      return LoadRaw<Floats<N>>(reinterpret_cast<const std::byte*>(&floats));
    }
#endif
    const Bits<N> half = LoadHalfBits<N>(from);
    const Bits<N> magnitude = half & 0x7fff;
    const Bits<N> normal = (magnitude << 13) + kRebias;
    const auto subnormal =
        __builtin_bit_cast(Bits<N>, Convert<float, N>(Convert<int32_t, N>(magnitude)) * 0x1p-24f);
    const Bits<N> bits = magnitude < 0x0400   ? subnormal
                         : magnitude < 0x7c00 ? normal
                                              : normal + kRebias;
    return __builtin_bit_cast(Floats<N>, bits | (half & 0x8000) << 16);
  }

  template <int N>
  static JAXOPS_INLINE void Store(std::byte* to, Floats<N> sums) {
#if defined(__AVX512F__)
    if constexpr (N == 16) {
      return StoreRaw(to, _mm512_maskz_cvtps_ph(0xffff, sums, _MM_FROUND_TO_NEAREST_INT));
    }
#endif
#if defined(__F16C__)
    if constexpr (N == 8) return StoreRaw(to, _mm256_cvtps_ph(sums, _MM_FROUND_TO_NEAREST_INT));
#endif
    const auto bits = __builtin_bit_cast(Bits<N>, sums);
    const Bits<N> magnitude = bits & 0x7fffffff;
    const Bits<N> normal = (magnitude - kRebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
    // The unit in the last place of 0.5f is 2^-24, so this addition rounds to a subnormal float16.
    const Bits<N> subnormal =
        __builtin_bit_cast(Bits<N>, __builtin_bit_cast(Floats<N>, magnitude) + 0.5f) & 0x7ff;
    const Bits<N> infinity = Bits<N>{} + 0x7c00;
    const Bits<N> half = magnitude < 0x38800000    ? subnormal  // Below 2^-14.
                         : magnitude < 0x47800000  ? normal     // Below 2^16.
                         : magnitude <= 0x7f800000 ? infinity
                                                   : infinity | 0x200;
    StoreRaw(to, Convert<uint16_t, N>(half | (bits >> 16 & 0x8000)));
  }
};

// Multiplies interleaved complex numbers by i.
template <class E, int N>
JAXOPS_INLINE Vector<typename E::Sum, N> MultiplyByI(Vector<typename E::Sum, N> v) {
  return SwapPairs<N>(v) * GenerateVector<typename E::Sum, N>([](int i) { return i % 2 ? 1 : -1; });
}

}  // namespace jaxops::cpu::JAXOPS_ISA
