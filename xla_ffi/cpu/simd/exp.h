// exp(x) for x <= 0, accurate to about one ULP.
#pragma once

#include "xla_ffi/cpu/simd/vector.h"

namespace jaxops::cpu::JAXOPS_ISA {

// Writes x = n ln 2 + r, and returns 2^n times a Taylor series in r. Subnormal results are flushed
// to 0, as in XLA.
template <class T, int N>
JAXOPS_INLINE Vector<T, N> ComputeNonPositiveExp(Vector<T, N> x) {
  using V = Vector<T, N>;
  constexpr bool kIsFloat = sizeof(T) == 4;
  using Integers = Vector<std::conditional_t<kIsFloat, uint32_t, uint64_t>, N>;
  constexpr int kFractionBits = kIsFloat ? 23 : 52, kBias = kIsFloat ? 127 : 1023;
  constexpr int kDegree = kIsFloat ? 7 : 13;
  // kLn2High has few enough significant bits that n * kLn2High is exact.
  constexpr T kLn2High = 0.693359375, kLn2Low = -2.121944400546905827679e-4;
  // Adding kRounder rounds to an integer, and leaves it with the exponent bias in the lowest bits.
  constexpr T kRounder = T(int64_t{3} << (kFractionBits - 1)) + kBias;

  const V rounded = x * T(1.442695040888963407360) + kRounder;
  const V n = rounded - kRounder;
  const V r = x - n * kLn2High - n * kLn2Low;
  V series = {};
  Unroll<kDegree + 1>([&]<int I>(Int<I>) JAXOPS_LAMBDA {
    constexpr T kCoefficient = [] {
      double factorial = 1;
      for (int k = 2; k <= kDegree - I; ++k) factorial *= k;
      return 1 / factorial;
    }();
    series = series * r + kCoefficient;
  });
  const V power = __builtin_bit_cast(V, __builtin_bit_cast(Integers, rounded) << kFractionBits);
  return n < T(1 - kBias) ? V{} : series * power;
}

}  // namespace jaxops::cpu::JAXOPS_ISA
