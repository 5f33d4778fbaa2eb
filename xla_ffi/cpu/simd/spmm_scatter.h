// The transpose of a sparse block times a narrow dense block. Each dense row is held in registers,
// and added to the output rows that its entries select.
#pragma once

#include "xla_ffi/cpu/simd/broadcasts.h"
#include "xla_ffi/cpu/simd/sddmm.h"

namespace jaxops::cpu::JAXOPS_ISA {

// With kComputesDots, also computes SddmmByRow for the same entries.
template <class Reader, bool kComputesDots>
[[gnu::noinline]] void SpmmScatterStrip(const Strip& strip, const std::byte* staged_values,
                                        ConstRows left, const std::byte* right = nullptr,
                                        std::byte* dots = nullptr) {
  using Sum = typename Reader::Element::Sum;
  constexpr int kVectorCount = Reader::kVectorCount;
  constexpr int kGroupSize =
      kComputesDots ? LeftStrip<Reader>::kGroupSize : SelectGroupSize(kVectorCount);
  const Reader reader(strip);
  const std::byte* const out = strip.dense.data;
  const auto* const values = reinterpret_cast<const Sum*>(staged_values);
  const int32_t* const row_starts = strip.row_starts;
  for (int64_t r = 0, e = 0, row_count = strip.row_count, first_entry = row_starts[0];
       r < row_count; ++r) {
    typename Reader::Sums terms[kVectorCount];
    Unroll<kVectorCount>(
        [&](auto v) JAXOPS_LAMBDA { terms[v] = reader.LoadLeft(left.data + r * left.stride, v); });
    const LeftStrip<Reader> left_strip(reader, left.data + r * left.stride);
    const auto add = [&]<int kSize>(int64_t entry,
                                    const std::byte*(&out_rows)[kSize]) JAXOPS_LAMBDA {
      reader.PrefetchStream(values + entry);
      if constexpr (kComputesDots) {
        const std::byte* right_rows[kSize];
        Unroll<kSize>([&](auto i) JAXOPS_LAMBDA { right_rows[i] = right + (out_rows[i] - out); });
        StoreRaw(dots + entry * sizeof(Sum), left_strip.ComputeDots(reader, right_rows));
      }
      Broadcasts<Sum, Reader::kLanes, kSize> factors;
      factors.Load(values + entry);
      Unroll<kSize>([&]<int I>(Int<I>) JAXOPS_LAMBDA {
        // The last two vectors may overlap, so all are read before any is written.
        typename Reader::Sums sums[kVectorCount];
        Unroll<kVectorCount>([&](auto v) JAXOPS_LAMBDA {
          sums[v] = reader.Load(out_rows[I], v) + factors.template Get<I>() * terms[v];
        });
        Unroll<kVectorCount>([&](auto v) JAXOPS_LAMBDA {
          reader.Store(const_cast<std::byte*>(out_rows[I]), v, sums[v]);
        });
      });
    };
    const int64_t end = row_starts[r + 1] - first_entry;
    if constexpr (kGroupSize > 1) reader.template ForEachGroup<kGroupSize>(e, end, add);
    reader.template ForEachGroup<1>(e, end, add);
  }
}

template <class E>
void SpmmScatter(const Strip& strip, const std::byte* values, ConstRows left) {
  DispatchReader<E, kMaxScatterBytes / kVectorBytes>(
      strip, [&]<class Reader>() { SpmmScatterStrip<Reader, false>(strip, values, left); });
}

template <class E>
void SpmmScatterSddmm(const Strip& strip, const std::byte* values, ConstRows left,
                      const std::byte* right, std::byte* dots) {
  DispatchReader<E, kMaxScatterBytes / kVectorBytes, PrefetchMode::kNone>(
      strip,
      [&]<class Reader>() { SpmmScatterStrip<Reader, true>(strip, values, left, right, dots); });
}

}  // namespace jaxops::cpu::JAXOPS_ISA
