// Fused SpMM and SDDMM, which share each load of a dense row.
#pragma once

#include "xla_ffi/cpu/simd/sddmm.h"

namespace jaxops::cpu::JAXOPS_ISA {

// Adds an entry's terms to `sums`, and returns the per-lane partial sums of its dot product.
template <class Reader>
JAXOPS_INLINE auto AccumulateEntry(const Reader& reader, const LeftStrip<Reader>& left_strip,
                                   const std::byte* dense, typename Reader::Element::Sum value,
                                   typename Reader::Sums (&sums)[Reader::kVectorCount]) {
  return left_strip.template Multiply<(Reader::kVectorCount >= 4)>(
      reader, 0, [&](auto v) JAXOPS_LAMBDA {
        const auto terms = PinToRegister(reader.Load(dense, v));
        sums[v] += value * terms;
        return terms;
      });
}

// Buffers the partial sums in batches, so that a row needs a single loop and a whole vector of dot
// products shares one horizontal sum.
template <class Reader>
[[gnu::noinline]] void SpmmSddmmStrip(const Strip& strip, const std::byte* staged_values, Rows out,
                                      ConstRows left, std::byte* dots) {
  using Sum = typename Reader::Element::Sum;
  using Sums = typename Reader::Sums;
  constexpr int64_t kBatchSize = 128;
  const Reader reader(strip);
  const auto* const values = reinterpret_cast<const Sum*>(staged_values);
  const int32_t* const row_starts = strip.row_starts;
  Sums partials[kBatchSize];
  int64_t e = 0, batch_start = 0;
  const auto flush_batch = [&] JAXOPS_LAMBDA {
    StoreHorizontalSums<Reader::kLanes>(partials, e - batch_start,
                                        dots + batch_start * sizeof(Sum));
    batch_start = e;
  };
  for (int64_t r = 0, row_count = strip.row_count, first_entry = row_starts[0]; r < row_count;
       ++r) {
    reader.PrefetchRowsAhead(left, r);
    reader.PrefetchRowsAhead(out, r);
    const LeftStrip<Reader> left_strip(reader, left.data + r * left.stride);
    Sums sums[Reader::kVectorCount] = {};
    Sums* next = partials + (e - batch_start);
    const auto add = [&](int64_t entry, const std::byte*(&dense)[1]) JAXOPS_LAMBDA {
      *next++ = AccumulateEntry(reader, left_strip, dense[0], values[entry], sums);
    };
    for (const int64_t end = row_starts[r + 1] - first_entry;; next = partials) {
      reader.template ForEachGroup<1>(
          e, end < batch_start + kBatchSize ? end : batch_start + kBatchSize, add);
      if (__builtin_expect(e < batch_start + kBatchSize, 1)) break;
      flush_batch();
    }
    Unroll<Reader::kVectorCount>(
        [&](auto v) JAXOPS_LAMBDA { reader.Store(out.data + r * out.stride, v, sums[v]); });
  }
  flush_batch();
}

// Loads values and stores dot products through `indexed.value_indices`, so that those cache misses
// overlap with the arithmetic.
template <class Reader>
[[gnu::noinline]] void SpmmSddmmIndexedStrip(const Strip& strip, const IndexedValues indexed,
                                             Rows out, ConstRows left) {
  using Sum = typename Reader::Element::Sum;
  using Sums = typename Reader::Sums;
  constexpr int kVectorCount = Reader::kVectorCount;
  // Grouping gains little once the registers are full, and its remainder loop delays the
  // prefetches.
  constexpr bool kFillsRegisters = 2 * kVectorCount >= kAvailableRegisters;
  constexpr int kGroupSize =
      kFillsRegisters && Reader::kPrefetches ? 1 : LeftStrip<Reader>::kGroupSize;
  constexpr int kChainCount = kVectorCount <= 2 && kGroupSize > 1 ? 2 : 1;
  const Reader reader(strip);
  const auto* const values = reinterpret_cast<const Sum*>(indexed.values);
  auto* const dots = reinterpret_cast<Sum*>(indexed.dots);
  const int32_t *const row_starts = strip.row_starts, *const columns = strip.columns;
  for (int64_t r = 0, e = 0, row_count = strip.row_count, first_entry = row_starts[0];
       r < row_count; ++r) {
    reader.PrefetchRowsAhead(left, r);
    reader.PrefetchRowsAhead(out, r);
    const LeftStrip<Reader> left_strip(reader, left.data + r * left.stride);
    Sums sums[kChainCount][kVectorCount] = {};
    // One entry at a time, since the addresses of a whole group would not fit in registers.
    const auto add = [&](int64_t entry, Sums(&chain)[kVectorCount]) JAXOPS_LAMBDA {
      const std::byte* dense[1];
      uint64_t slot[1];
      reader.GetDenseRows(entry, dense);
      Prefetch<true>(dots, static_cast<uint32_t>(
                               indexed.value_indices[entry + IndexedValues::kPrefetchDistance]) *
                               sizeof(Sum));
      LoadChecked(indexed.value_indices + entry, indexed.capacity, slot);
      return AccumulateEntry(reader, left_strip, dense[0], values[slot[0]], chain);
    };
    const auto add_groups = [&]<int kSize>(Int<kSize>, int64_t end) JAXOPS_LAMBDA {
#pragma GCC unroll 1
      for (; e + kSize <= end; e += kSize) {
        reader.PrefetchStream(columns + e);
        reader.PrefetchStream(indexed.value_indices + e);
        Sums partials[kSize];
        Unroll<kSize>([&](auto i)
                          JAXOPS_LAMBDA { partials[i] = add(e + i, sums[i % kChainCount]); });
        const auto group_dots = ComputeCompactHorizontalSums<Reader::kLanes>(partials);
        const int32_t* const group_slots = indexed.value_indices + e;
        Unroll<kSize>([&](auto i) JAXOPS_LAMBDA {
          dots[group_slots[i]] = ExtractLane<kSize>(group_dots, i);
        });
      }
    };
    const int64_t end = row_starts[r + 1] - first_entry;
    if constexpr (kGroupSize > 1) add_groups(Int<kGroupSize>(), end);
    add_groups(Int<1>(), end);
    Unroll<kVectorCount>([&](auto v) JAXOPS_LAMBDA {
      if constexpr (kChainCount > 1) sums[0][v] += sums[1][v];
      reader.Store(out.data + r * out.stride, v, sums[0][v]);
    });
  }
}

template <class E>
void SpmmSddmm(const Strip& strip, const std::byte* values, Rows sums, ConstRows left,
               std::byte* dots) {
  DispatchReader<E, kMaxFusedVectors>(
      strip, [&]<class Reader>() { SpmmSddmmStrip<Reader>(strip, values, sums, left, dots); });
}

template <class E>
void SpmmSddmmIndexed(const Strip& strip, const IndexedValues& indexed, Rows sums, ConstRows left) {
  const auto run_strip = [&]<class Reader>() {
    SpmmSddmmIndexedStrip<Reader>(strip, indexed, sums, left);
  };
  // The planner selects PrefetchMode::kAlternateLines only for a strip of one cache line.
  if (strip.prefetches_alternate_lines) {
    return DispatchReader<E, 64 / kVectorBytes, kMinimalPrefetch<E>>(strip, run_strip);
  }
  DispatchReader<E, kMaxVectors<E>>(strip, run_strip);
}

}  // namespace jaxops::cpu::JAXOPS_ISA
