// Loads consecutive scalars and broadcasts each to a vector.
#pragma once

#include "xla_ffi/cpu/simd/element.h"

namespace jaxops::cpu::JAXOPS_ISA {

// Fills a vector with copies of the 16 bytes at `from`. Compilers do not emit the broadcast load.
template <class V>
JAXOPS_INLINE V LoadRepeated(const std::byte* from) {
#if defined(__AVX512F__)
  if constexpr (sizeof(V) == 64) {
    return (V)_mm512_maskz_broadcast_f32x4(0xffff, LoadRaw<__m128>(from));
  }
#endif
#if defined(__AVX2__)
  if constexpr (sizeof(V) == 32) return (V)_mm256_broadcastsi128_si256(LoadRaw<__m128i>(from));
#endif
  if constexpr (sizeof(V) == 16) return LoadRaw<V>(from);
}

// One 16-byte load plus shuffles leaves the load ports free for the dense rows.
template <class T, int N, int kCount>
class Broadcasts {
  using V = Vector<T, N>;
  static constexpr int kPerLoad = 16 / sizeof(T);
  static constexpr bool kShuffles = sizeof(V) >= 16 && kCount % kPerLoad == 0;

 public:
  JAXOPS_INLINE void Load(const T* from) {
    Unroll<kShuffles ? kCount / kPerLoad : kCount>([&](auto i) JAXOPS_LAMBDA {
      if constexpr (kShuffles) {
        loaded_[i] = LoadRepeated<V>(reinterpret_cast<const std::byte*>(from + i * kPerLoad));
      } else {
        loaded_[i] = from[i];
      }
    });
  }

  // Returns scalar I, as a vector or as a scalar.
  template <int I>
  JAXOPS_INLINE auto Get() const {
    if constexpr (kShuffles) {
      const V v = loaded_[I / kPerLoad];
      return [&]<int... L>(std::integer_sequence<int, L...>) JAXOPS_LAMBDA {
        return __builtin_shufflevector(v, v, (L / kPerLoad * kPerLoad + I % kPerLoad)...);
      }(std::make_integer_sequence<int, N>());
    } else {
      return loaded_[I];
    }
  }

 private:
  std::conditional_t<kShuffles, V, T> loaded_[kCount];
};

}  // namespace jaxops::cpu::JAXOPS_ISA
