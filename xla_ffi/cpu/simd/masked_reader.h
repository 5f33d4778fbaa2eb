// Reads a strip that is narrower than a vector with one masked load instead of two narrower loads.
#pragma once

#include "xla_ffi/cpu/simd/strip.h"

namespace jaxops::cpu::JAXOPS_ISA {

#if defined(__AVX512F__)

// Only for accumulators of up to 32 bytes, since wider loads split too many cache lines. It is
// slower in kernels that store to the dense rows or compute horizontal sums.
template <class E, int N, PrefetchMode kPrefetch>
class MaskedReader : public StripReader<E, N, 1, kPrefetch> {
  using Base = StripReader<E, N, 1, kPrefetch>;

 public:
  using Sums = typename Base::Sums;

  explicit MaskedReader(const Strip& strip)
      : Base(strip),
        stored_mask_((1u << strip.width * E::kStoredBytes) - 1),
        sum_mask_((1u << strip.width * E::kSumBytes) - 1) {}

  JAXOPS_INLINE Sums Load(const std::byte* row, int) const {
    if constexpr (N * E::kStoredBytes <= 16) {
      return ConvertToSums(_mm_maskz_loadu_epi8(stored_mask_, row));
    } else {
      return ConvertToSums(_mm256_maskz_loadu_epi8(stored_mask_, row));
    }
  }

  JAXOPS_INLINE void Store(std::byte* row, int, Sums sums) const {
    if constexpr (sizeof(Sums) == 16) {
      _mm_mask_storeu_epi8(row, sum_mask_, (__m128i)sums);
    } else {
      _mm256_mask_storeu_epi8(row, sum_mask_, (__m256i)sums);
    }
  }

 private:
  static JAXOPS_INLINE Sums ConvertToSums(const auto& stored) {
    return E::template Load<N>(reinterpret_cast<const std::byte*>(&stored));
  }

  const uint32_t stored_mask_;
  const uint32_t sum_mask_;
};

#endif

// Like DispatchReader, for a MaskedReader. Returns false, without calling `kernel`, if none
// applies.
template <class E, PrefetchMode kPrefetch, class Kernel>
JAXOPS_INLINE bool DispatchMaskedReader([[maybe_unused]] const Strip& strip,
                                        [[maybe_unused]] const Kernel& kernel) {
  bool is_applicable = false;
#if defined(__AVX512F__)
  if constexpr (E::kParts == 1 && std::is_floating_point_v<typename E::Sum>) {
    Unroll<8 / E::kSumBytes>([&]<int I>(Int<I>) JAXOPS_LAMBDA {
      constexpr int N = 4 << I;
      if (strip.width <= N / 2 || strip.width >= N) return;
      is_applicable = true;
      strip.prefetch_distance > 0
          ? kernel.template operator()<MaskedReader<E, N, kPrefetch>>()
          : kernel.template operator()<MaskedReader<E, N, PrefetchMode::kNone>>();
    });
  }
#endif
  return is_applicable;
}

}  // namespace jaxops::cpu::JAXOPS_ISA
