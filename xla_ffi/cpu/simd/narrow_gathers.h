// Narrow SpMM that loads the dense rows with AVX-512 gathers.
#pragma once

#include "xla_ffi/cpu/simd/horizontal_sum.h"
#include "xla_ffi/cpu/simd/narrow_block.h"

namespace jaxops::cpu::JAXOPS_ISA {

#if defined(__AVX512F__)

// Has the interface of ScalarLoads.
template <class Block>
class VectorGathers {
  using T = typename Block::Scalar;
  using Row = typename Block::Row;
  static constexpr int kLanes = NativeElement<T>::kLanes;
  static constexpr int kEntryCount = kLanes / Block::kWidth;
  using V = Vector<T, kLanes>;

 public:
  static constexpr int kMaxShortRowElements = 10;

  template <bool kHasInodes>
  [[gnu::noinline]] static void SpmmLongRows(const Block block) {
    V partials[kEntryCount + kInodeRows - 1];
    int64_t pending_count = 0;
    std::byte* out = block.out;
    block.template ForEachInode<kHasInodes>([&]<int kRowCount>(Int<kRowCount>,
                                                               int64_t r) JAXOPS_LAMBDA {
      const int64_t begin = block.GetRowStart(r), end = block.GetRowStart(r + 1);
      V sums[kRowCount] = {};
      ForEachGroup(begin, end, [&](int64_t e, __mmask16 mask) JAXOPS_LAMBDA {
        const V dense = GatherRows(block, e, mask);
        Unroll<kRowCount>([&](auto i) JAXOPS_LAMBDA {
          sums[i] += LoadValues(block, e + i * (end - begin), mask) * dense;
        });
      });
      Unroll<kRowCount>([&](auto i) JAXOPS_LAMBDA { partials[pending_count++] = sums[i]; });
      if (pending_count < kEntryCount) return;
      StoreRaw(out, ComputeHorizontalSums<kLanes, Block::kWidth>(partials));
      out += sizeof(V);
      pending_count -= kEntryCount;
      Unroll<kRowCount - 1>([&](auto i) JAXOPS_LAMBDA { partials[i] = partials[kEntryCount + i]; });
    });
    StoreHorizontalSums<kLanes, Block::kWidth>(partials, pending_count, out);
  }

  // May store up to one vector past the last term.
  static JAXOPS_INLINE void StoreTerms(const Block& block, std::byte* terms) {
    ForEachGroup(0, block.GetRowStart(block.row_count),
                 [&](int64_t e, __mmask16 mask) JAXOPS_LAMBDA {
                   // Adding to zero turns -0 into 0, as in any other sum.
                   StoreRaw(terms + e * sizeof(Row),
                            V{} + LoadValues(block, e, mask) * GatherRows(block, e, mask));
                 });
  }

 private:
  // Calls process(first entry, mask) for each group of kEntryCount entries, and for the remainder.
  template <class Process>
  static JAXOPS_INLINE void ForEachGroup(int64_t e, int64_t end, const Process& process) {
    for (; e + kEntryCount < end; e += kEntryCount) process(e, (1 << kEntryCount) - 1);
    process(e, (1 << (end - e)) - 1);
  }

  // A narrow product is bound by the bandwidth of reading the matrix.
  static constexpr int kMatrixPrefetchDistance = 256;

  static JAXOPS_INLINE V GatherRows(const Block& block, int64_t e, __mmask16 mask) {
    Prefetch(block.columns + e, sizeof(int32_t[kMatrixPrefetchDistance]));
    if constexpr (sizeof(Row) == 4) {
      const __m512i columns = _mm512_maskz_loadu_epi32(mask, block.columns + e);
      if (_mm512_mask_cmpge_epu32_mask(mask, columns, _mm512_set1_epi32(block.dense_row_count))) {
        ThrowInvalidIndex();
      }
      return (V)_mm512_mask_i32gather_ps(__m512{}, mask, columns, block.dense, 4);
    } else {
      const __m256i columns = _mm256_maskz_loadu_epi32(mask, block.columns + e);
      if (_mm256_mask_cmpge_epu32_mask(mask, columns, _mm256_set1_epi32(block.dense_row_count))) {
        ThrowInvalidIndex();
      }
      return (V)_mm512_mask_i32gather_pd(__m512d{}, mask, columns, block.dense, 8);
    }
  }

  // Repeats each value once for each column of the operand.
  static JAXOPS_INLINE V LoadValues(const Block& block, int64_t e, __mmask16 mask) {
    Prefetch(block.values + e, sizeof(T[kMatrixPrefetchDistance]));
    if constexpr (sizeof(T) == 8) {
      return _mm512_maskz_loadu_pd(mask, block.values + e);
    } else if constexpr (Block::kWidth == 1) {
      return _mm512_maskz_loadu_ps(mask, block.values + e);
    } else {
      const __m256 v = _mm256_maskz_loadu_ps(mask, block.values + e);
      return __builtin_shufflevector(v, v, 0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7);
    }
  }
};

#endif

}  // namespace jaxops::cpu::JAXOPS_ISA
