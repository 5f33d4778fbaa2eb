// SpMM of sparse rows with a strip of dense columns. Each row's accumulators stay in registers.
#pragma once

#include "xla_ffi/cpu/simd/accumulators.h"
#include "xla_ffi/cpu/simd/broadcasts.h"
#include "xla_ffi/cpu/simd/masked_reader.h"
#include "xla_ffi/cpu/simd/spmm_narrow.h"
#include "xla_ffi/cpu/simd/strip.h"

namespace jaxops::cpu::JAXOPS_ISA {

// Multiplies kRowCount rows from `first_row` on, which have identical columns. The entries of the
// first are [e, end).
template <int kRowCount, class Accumulator, class Reader>
JAXOPS_INLINE void SpmmRows(const Reader& reader, const std::byte* staged_values, int64_t first_row,
                            int64_t& e, int64_t end, Rows out,
                            const typename Accumulator::Options& options) {
  using E = typename Reader::Element;
  constexpr int kVectorCount = Reader::kVectorCount;
  constexpr int kAccumulatorCount = kRowCount * kVectorCount;
  // A group's remainder loop adds a branch misprediction, which also delays the prefetches.
  constexpr int kGroupSize =
      Reader::kPrefetchesAlternateLines ? 1 : Accumulator::GetGroupSize(kAccumulatorCount);
  constexpr int kChainCount = kGroupSize > 1 ? Accumulator::GetChainCount(kAccumulatorCount) : 1;
  const auto* const values = reinterpret_cast<const typename E::Sum*>(staged_values);
  const int64_t length = end - e;

  Accumulator accumulators[kChainCount][kAccumulatorCount];
  Unroll<kChainCount * kAccumulatorCount>([&](auto i) JAXOPS_LAMBDA {
    accumulators[i / kAccumulatorCount][i % kAccumulatorCount].Initialize(options, e);
  });
  const auto add = [&]<int kSize>(int64_t entry,
                                  const std::byte*(&dense_rows)[kSize]) JAXOPS_LAMBDA {
    reader.PrefetchStream(values + entry * E::kParts);
    Broadcasts<typename E::Sum, Reader::kLanes, kSize * E::kParts> factors[kRowCount];
    Unroll<kRowCount>(
        [&](auto r) JAXOPS_LAMBDA { factors[r].Load(values + (entry + r * length) * E::kParts); });
    Unroll<kSize * E::kParts>([&]<int F>(Int<F>) JAXOPS_LAMBDA {
      constexpr int j = F / E::kParts;
      Unroll<kAccumulatorCount>([&](auto i) JAXOPS_LAMBDA {
        accumulators[j % kChainCount][i].Add(options, F % E::kParts,
                                             factors[i % kRowCount].template Get<F>(),
                                             reader.Load(dense_rows[j], i / kRowCount), entry + j);
      });
    });
  };
  if constexpr (kGroupSize > 1) {
    if (e + kGroupSize <= end) {
      reader.template ForEachGroup<kGroupSize>(e, end, add);
      Unroll<(kChainCount - 1) * kAccumulatorCount>([&](auto i) JAXOPS_LAMBDA {
        accumulators[0][i % kAccumulatorCount].Combine(
            accumulators[i / kAccumulatorCount + 1][i % kAccumulatorCount]);
      });
    }
  }
  reader.template ForEachGroup<1>(e, end, add);
  e += (kRowCount - 1) * length;

  Unroll<kAccumulatorCount>([&](auto i) JAXOPS_LAMBDA {
    const int64_t row = first_row + i % kRowCount;
    const int v = i / kRowCount;
    reader.Store(out.data + row * out.stride, v,
                 accumulators[0][i].Finalize(options, row, reader.GetLaneOffset(v), length == 0));
  });
}

template <class Reader, class Accumulator, bool kHasInodes = false>
[[gnu::noinline]] void SpmmStrip(const Strip& strip, const std::byte* values, Rows out,
                                 typename Accumulator::Options options = {}) {
  const Reader reader(strip);
  const int32_t *const row_starts = strip.row_starts, *const columns = strip.columns;
  const int64_t first_entry = row_starts[0];
  int64_t e = 0;
  for (int64_t r = 0, row_count = strip.row_count; r < row_count; ++r) {
    reader.PrefetchRowsAhead(out, r);
    const int64_t end = row_starts[r + 1] - first_entry;
    if constexpr (kHasInodes) {
      if (r + kInodeRows <= row_count && IsInode(row_starts + r, columns + e)) {
        SpmmRows<kInodeRows, Accumulator>(reader, values, r, e, end, out, options);
        r += kInodeRows - 1;
        continue;
      }
    }
    SpmmRows<1, Accumulator>(reader, values, r, e, end, out, options);
  }
}

template <class E, bool kHasInodes>
void Spmm(const Strip& strip, const std::byte* values, Rows sums) {
  if constexpr (std::is_floating_point_v<typename E::Stored> && E::kParts == 1) {
    // Wider rows fill enough of a vector for the general kernel.
    constexpr int kMaxNarrowWidth = 8 / E::kSumBytes;
    const int64_t stride = strip.width * E::kSumBytes;
    if (strip.width <= kMaxNarrowWidth && strip.dense.stride == stride && sums.stride == stride) {
      return DispatchLaneCount<1, kMaxNarrowWidth>(strip.width, [&]<int kWidth>(Int<kWidth>) {
        SpmmNarrow<typename E::Sum, kWidth, kHasInodes>(strip, values, sums.data);
      });
    }
  }
  constexpr int kVectorLimit = kHasInodes ? kMaxInodeVectors : kMaxVectors<E>;
  const auto run_strip = [&]<class Reader>() {
    SpmmStrip<Reader, SumAccumulator<Reader>, kHasInodes>(strip, values, sums);
  };
  constexpr PrefetchMode kReducedPrefetch = kHasInodes ? PrefetchMode::kNone : kMinimalPrefetch<E>;
  if (DispatchMaskedReader<E, kReducedPrefetch>(strip, run_strip)) return;
  DispatchReader<E, kVectorLimit, kReducedPrefetch>(strip, run_strip);
}

template <class E>
void SpmmMinMax(const Strip& strip, const std::byte* values, Rows out, MinMaxOptions options) {
  DispatchReader<E, kMaxMinMaxVectors>(strip, [&]<class Reader>() {
    options.arg_indices.data
        ? SpmmStrip<Reader, MinMaxAccumulator<Reader, true>>(strip, values, out, options)
        : SpmmStrip<Reader, MinMaxAccumulator<Reader, false>>(strip, values, out, options);
  });
}

}  // namespace jaxops::cpu::JAXOPS_ISA
