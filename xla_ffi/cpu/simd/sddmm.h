// SDDMM: one dot product per entry, with the strip of the left operand's row held in registers.
#pragma once

#include "xla_ffi/cpu/simd/horizontal_sum.h"
#include "xla_ffi/cpu/simd/strip.h"

namespace jaxops::cpu::JAXOPS_ISA {

// A strip of one row of the left operand. For complex values it holds two sets of factors, for the
// real and the imaginary part of a product.
template <class Reader>
class LeftStrip {
  using E = typename Reader::Element;
  using Sum = typename E::Sum;
  using Sums = typename Reader::Sums;
  static constexpr int N = Reader::kLanes;
  static constexpr int kLast = Reader::kVectorCount - 1;

 public:
  // The number of entries that share one horizontal sum and one store. For a wide strip, their cost
  // is negligible.
  static constexpr int kGroupSize = kLast >= 8 ? 1
                                    : N == 1   ? 16 / E::kSumBytes
                                               : kLanesPer128Bits<Sums, N> / E::kParts;

  JAXOPS_INLINE LeftStrip(const Reader& reader, const std::byte* left) {
    Unroll<kLast + 1>([&](auto v) JAXOPS_LAMBDA {
      factors_[0][v] = reader.LoadLeft(left, v);
      if constexpr (E::kParts == 2) {
        factors_[1][v] = SwapPairs<N>(factors_[0][v]);
        factors_[0][v] *= GenerateVector<Sum, N>([](int i) { return i % 2 ? -1 : 1; });
      }
    });
  }

  // Returns the per-lane partial sums of component `part` of the dot product with the vectors
  // terms(v). kTwoChains hides the FMA latency when no other entry is in flight.
  template <bool kTwoChains = (kLast >= 8), class Terms>
  JAXOPS_INLINE Sums Multiply(const Reader& reader, int part, const Terms& terms) const {
    // Adding to zero turns -0 into 0, as in any other sum.
    Sums sums = Sums{} + factors_[part][kLast] * terms(Int<kLast>());
    if constexpr (kLast > 0) {
      // Masks the lanes that overlap the previous vector.
      const auto overlap = static_cast<LaneIndex<Sum>>(kLast * N - reader.GetLaneOffset(kLast));
      sums = MakeLaneIndices<Sum, N>() >= overlap ? sums : Sums{};
    }
    if constexpr (kTwoChains) {
      Sums other = factors_[part][0] * terms(Int<0>());
      Unroll<kLast - 1>([&]<int V>(Int<V>) JAXOPS_LAMBDA {
        (V % 2 ? sums : other) += factors_[part][V + 1] * terms(Int<V + 1>());
      });
      return sums + other;
    }
    Unroll<kLast>([&](auto v) JAXOPS_LAMBDA { sums += factors_[part][v] * terms(v); });
    return sums;
  }

  // Returns the dot products with kSize dense rows.
  template <int kSize>
  JAXOPS_INLINE auto ComputeDots(const Reader& reader,
                                 const std::byte* (&dense_rows)[kSize]) const {
    Sums partials[kSize * E::kParts];
    Unroll<kSize * E::kParts>([&](auto i) JAXOPS_LAMBDA {
      const std::byte* const row = dense_rows[i / E::kParts];
      partials[i] =
          Multiply(reader, i % E::kParts, [&](int v) JAXOPS_LAMBDA { return reader.Load(row, v); });
    });
    return ComputeCompactHorizontalSums<N>(partials);
  }

 private:
  Sums factors_[E::kParts][kLast + 1];
};

template <class Reader>
[[gnu::noinline]] void SddmmByRow(const Strip& strip, ConstRows left, std::byte* out) {
  using E = typename Reader::Element;
  constexpr int kGroupSize = LeftStrip<Reader>::kGroupSize;
  const Reader reader(strip);
  const int32_t* const row_starts = strip.row_starts;
  const int64_t row_count = strip.row_count, first_entry = row_starts[0],
                entry_count = CountEntries(strip);
  for (int64_t r = 0; r < row_count; ++r) {
    reader.PrefetchRowsAhead(left, r);
    const LeftStrip<Reader> left_strip(reader, left.data + r * left.stride);
    const auto store_dots = [&]<int kSize>(int64_t entry,
                                           const std::byte*(&dense)[kSize]) JAXOPS_LAMBDA {
      StoreRaw(out + entry * E::kParts * E::kSumBytes, left_strip.ComputeDots(reader, dense));
    };
    int64_t e = row_starts[r] - first_entry;
    const int64_t end = row_starts[r + 1] - first_entry;
    if constexpr (kGroupSize > 1) {
      // The last group overruns into the next rows, which overwrite its results. That is faster
      // than a remainder loop.
      const int64_t group_end = end + kGroupSize - 1;
      reader.template ForEachGroup<kGroupSize>(e, group_end < entry_count ? group_end : entry_count,
                                               store_dots);
    }
    reader.template ForEachGroup<1>(e, end, store_dots);
  }
}

// For a narrow strip with short rows, reloading the left row for each entry is faster than a loop
// per row. The strip must have at least Reader::kLanes entries.
template <class Reader>
[[gnu::noinline]] void SddmmByGroup(const Strip& strip, ConstRows left, std::byte* out) {
  constexpr int N = Reader::kLanes;
  constexpr int kGroupSize = N < 4 ? N : 4;
  constexpr int kFillLanes = kVectorBytes / sizeof(int16_t);
  const int32_t* const row_starts = strip.row_starts;
  const int64_t entry_count = CountEntries(strip);

  // Each row's stores overrun its end, and the next row overwrites the excess.
  int16_t entry_rows[kMaxBlockEntries + kFillLanes];
  for (int64_t r = 0, row_count = strip.row_count, first_entry = row_starts[0]; r < row_count;
       ++r) {
    const auto fill = Vector<int16_t, kFillLanes>{} + static_cast<int16_t>(r);
    int64_t e = row_starts[r] - first_entry;
    const int64_t end = row_starts[r + 1] - first_entry;
    do StoreRaw(reinterpret_cast<std::byte*>(entry_rows + e), fill);
    while ((e += kFillLanes) < end);
  }

  const Reader reader(strip);
  for (int64_t next = 0; next < entry_count; next += N) {
    const int64_t e = next + N <= entry_count ? next : entry_count - N;
    typename Reader::Sums partials[N];
    const std::byte* dense[kGroupSize];
    Unroll<N>([&](auto i) JAXOPS_LAMBDA {
      if (i % kGroupSize == 0) reader.GetDenseRows(e + i, dense);
      const LeftStrip<Reader> left_strip(reader, left.data + entry_rows[e + i] * left.stride);
      partials[i] = left_strip.Multiply(
          reader, 0, [&](int v) JAXOPS_LAMBDA { return reader.Load(dense[i % kGroupSize], v); });
    });
    StoreRaw(out + e * Reader::Element::kSumBytes, ComputeHorizontalSums<N>(partials));
  }
}

template <class E>
void Sddmm(const Strip& strip, ConstRows left, std::byte* sums) {
  DispatchReader<E, kMaxVectors<E>>(strip, [&]<class Reader>() {
    if constexpr (E::kParts == 1 && Reader::kLanes > 1 && Reader::kVectorCount <= 2) {
      const int64_t entry_count = CountEntries(strip);
      if (entry_count >= Reader::kLanes && entry_count < 8 * strip.row_count) {
        return SddmmByGroup<Reader>(strip, left, sums);
      }
    }
    SddmmByRow<Reader>(strip, left, sums);
  });
}

}  // namespace jaxops::cpu::JAXOPS_ISA
