// SpMM with a contiguous dense operand of one or two columns.
#pragma once

#include "xla_ffi/cpu/simd/horizontal_sum.h"
#include "xla_ffi/cpu/simd/narrow_gathers.h"
#include "xla_ffi/cpu/simd/narrow_loads.h"

namespace jaxops::cpu::JAXOPS_ISA {

// The loop exit of a short row is often mispredicted. So this computes all terms regardless of row
// boundaries, and then sums each row with masked vectors of N lanes, usually just one.
template <int N, class Method, class Block>
[[gnu::noinline]] void SpmmShortRows(const Block block) {
  using T = typename Block::Scalar;
  using V = Vector<T, N>;
  constexpr int kWidth = Block::kWidth, kRowBytes = kWidth * sizeof(T);
  alignas(kVectorBytes) std::byte terms[kMaxBlockEntries * kRowBytes + kVectorBytes];
  Method::StoreTerms(block, terms);
  StoreRaw(terms + block.GetRowStart(block.row_count) * kRowBytes, V{});

  const auto compute_partial_sums = [&](int64_t r) JAXOPS_LAMBDA {
    const std::byte* next = terms + block.GetRowStart(r) * kRowBytes;
    LaneIndex<T> remaining_lanes = (block.row_starts[r + 1] - block.row_starts[r]) * kWidth;
    V sums = MakeLaneIndices<T, N>() < remaining_lanes ? LoadRaw<V>(next) : V{};
    while (__builtin_expect(remaining_lanes > N, 0)) {
      remaining_lanes -= N;
      next += sizeof(V);
      sums += MakeLaneIndices<T, N>() < remaining_lanes ? LoadRaw<V>(next) : V{};
    }
    return sums;
  };
  constexpr int kGroupSize = N / kWidth;
  int64_t r = 0;
  for (; r + kGroupSize <= block.row_count; r += kGroupSize) {
    V partials[kGroupSize];
    Unroll<kGroupSize>([&](auto i) JAXOPS_LAMBDA { partials[i] = compute_partial_sums(r + i); });
    StoreRaw(block.out + r * kRowBytes, ComputeHorizontalSums<N, kWidth>(partials));
  }
  V remainder_sums[kGroupSize];
  for (int64_t i = r; i < block.row_count; ++i) remainder_sums[i - r] = compute_partial_sums(i);
  StoreHorizontalSums<N, kWidth>(remainder_sums, block.row_count - r, block.out + r * kRowBytes);
}

template <class Method, bool kHasInodes, class Block>
JAXOPS_INLINE void DispatchRowLength(const Block& block) {
  constexpr int kLanes = NativeElement<typename Block::Scalar>::kLanes, kWidth = Block::kWidth;
  const int64_t entry_count = block.GetRowStart(block.row_count);
  if (entry_count <= 3 * block.row_count) {
    SpmmShortRows<(4 * kWidth < kLanes ? 4 * kWidth : kLanes), Method>(block);
  } else if (entry_count * kWidth <= Method::kMaxShortRowElements * block.row_count) {
    SpmmShortRows<kLanes, Method>(block);
  } else {
    Method::template SpmmLongRows<kHasInodes>(block);
  }
}

template <class T, int kWidth, bool kHasInodes>
void SpmmNarrow(const Strip& strip, const std::byte* values, std::byte* out) {
  using Block = NarrowBlock<T, kWidth>;
  const Block block(strip, values, out);
#if defined(__AVX512F__)
  if (strip.has_fast_gathers) return DispatchRowLength<VectorGathers<Block>, kHasInodes>(block);
#endif
  DispatchRowLength<ScalarLoads<Block>, kHasInodes>(block);
}

}  // namespace jaxops::cpu::JAXOPS_ISA
