// Maps a strip of a dense row onto vectors, for all product kernels.
#pragma once

#include "xla_ffi/cpu/kernels.h"
#include "xla_ffi/cpu/simd/element.h"

namespace jaxops::cpu::JAXOPS_ISA {

// Integer kernels are bound by multiplication and not by loads, so wider strips would only add
// build time.
template <class E>
inline constexpr int kMaxVectors =
    std::is_integral_v<typename E::Sum> ? 4 : kAccumulatorRegisters / E::kParts;
static_assert(kAccumulatorRegisters * kVectorBytes <= kMaxStripBytes);

// The rows of an i-node together may use nearly all registers.
inline constexpr int kMaxInodeVectors = kAvailableRegisters / kInodeRows;

// Independent accumulator chains hide the FMA latency when a row has few accumulators.
constexpr int SelectChainCount(int register_count) {
  return register_count == 1 ? 4 : register_count <= 3 ? 2 : 1;
}

// With few accumulators the loads of indices and values matter, and a group of entries shares them.
constexpr int SelectGroupSize(int register_count) { return register_count <= 4 ? 4 : 1; }

// Returns an address that may lie past the end of an array. It is opaque to GCC, which would
// otherwise allocate a register for `base` plus each further offset.
JAXOPS_INLINE const void* ComputeOpaqueAddress(const void* base, uintptr_t offset) {
  uintptr_t address = reinterpret_cast<uintptr_t>(base) + offset;
  asm("" : "+r"(address));
  return reinterpret_cast<const void*>(address);
}

template <bool kForWriting = false>
JAXOPS_INLINE void Prefetch(const void* base, uintptr_t offset) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(base) + offset;
  __builtin_prefetch(reinterpret_cast<const void*>(address), kForWriting);
}

JAXOPS_INLINE int64_t CountEntries(const Strip& strip) {
  return strip.row_starts[strip.row_count] - strip.row_starts[0];
}

// Loads the columns of kCount consecutive entries, two per load, since the load ports are the
// bottleneck.
template <int kCount>
JAXOPS_INLINE void LoadColumns(const int32_t* from, uint64_t (&columns)[kCount]) {
  static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
  Unroll<kCount / 2>([&](auto i) JAXOPS_LAMBDA {
    const auto pair = LoadRaw<uint64_t>(reinterpret_cast<const std::byte*>(from + 2 * i));
    columns[2 * i] = static_cast<uint32_t>(pair);
    columns[2 * i + 1] = pair >> 32;
  });
  if constexpr (kCount % 2) columns[kCount - 1] = static_cast<uint32_t>(from[kCount - 1]);
}

// These branches are faster than a separate validation pass, which would load the indices twice.
template <int kCount>
JAXOPS_INLINE void LoadChecked(const int32_t* from, uint64_t bound, uint64_t (&indices)[kCount]) {
  LoadColumns(from, indices);
  Unroll<kCount>([&](auto i) JAXOPS_LAMBDA {
    if (indices[i] >= bound) ThrowInvalidIndex();
  });
}

// Whether the kInodeRows rows from `row_starts` on, whose entries begin at `columns`, have
// identical columns.
JAXOPS_INLINE bool IsInode(const int32_t* row_starts, const int32_t* columns) {
  const int64_t length = row_starts[1] - row_starts[0];
  for (int r = 1; r < kInodeRows; ++r) {
    if (row_starts[r + 1] - row_starts[r] != length) return false;
  }
  return __builtin_memcmp(columns, columns + length, (kInodeRows - 1) * length * sizeof(int32_t)) ==
         0;
}

// Each prefetch occupies a load port, which AVX2 kernels saturate. For an operand in L3,
// prefetching alternate cache lines is sufficient.
template <class E>
inline constexpr PrefetchMode kMinimalPrefetch =
    kVectorBytes == 32 && std::is_floating_point_v<typename E::Stored> && E::kParts == 1
        ? PrefetchMode::kAlternateLines
        : PrefetchMode::kAllLines;

// Reads a strip as VectorCount vectors of N lanes. The last vector ends at the end of the strip,
// and may overlap the previous one, so that no width needs a scalar tail.
//
// Kernels hold it by value, since a store through std::byte* could alias a referenced one.
template <class E, int N, int VectorCount, PrefetchMode kPrefetch>
class StripReader {
 public:
  using Element = E;
  using Sums = Vector<typename E::Sum, N>;
  static constexpr int kLanes = N;
  static constexpr int kVectorCount = VectorCount;
  static constexpr bool kPrefetches = kPrefetch != PrefetchMode::kNone;
  static constexpr bool kPrefetchesAlternateLines = kPrefetch == PrefetchMode::kAlternateLines;

  explicit StripReader(const Strip& strip)
      : strip_(strip),
        last_lane_(kVectorCount == 1 ? 0 : strip.width * E::kParts - N),
        last_dense_lane_(strip.is_packed && N == E::kLanes ? (kVectorCount - 1) * N : last_lane_) {}

  JAXOPS_INLINE int64_t GetLaneOffset(int v) const {
    return v == kVectorCount - 1 ? last_lane_ : v * N;
  }

  JAXOPS_INLINE Sums Load(const std::byte* row, int v) const {
    const int64_t lane = kVectorCount > 1 && v == kVectorCount - 1 ? last_dense_lane_ : v * N;
    return E::template Load<N>(row + lane * E::kStoredBytes);
  }

  // For the left operand, which is never packed.
  JAXOPS_INLINE Sums LoadLeft(const std::byte* row, int v) const {
    return E::template Load<N>(row + GetLaneOffset(v) * E::kStoredBytes);
  }

  // Stores vector `v` of a row of accumulators.
  JAXOPS_INLINE void Store(std::byte* row, int v, Sums sums) const {
    StoreRaw(row + GetLaneOffset(v) * E::kSumBytes, sums);
  }

  // Bounds-checks the columns of the kGroupSize entries from `e` on, and returns their dense rows.
  template <int kGroupSize>
  JAXOPS_INLINE void GetDenseRows(int64_t e, const std::byte* (&dense_rows)[kGroupSize]) const {
    uint64_t columns[kGroupSize];
    if constexpr (kPrefetches) {
      LoadColumns(strip_.columns + e + strip_.prefetch_distance, columns);
      Unroll<kGroupSize>([&](auto i) JAXOPS_LAMBDA { PrefetchRow(columns[i]); });
    }
    LoadChecked(strip_.columns + e, strip_.dense_row_count, columns);
    Unroll<kGroupSize>([&](auto i) JAXOPS_LAMBDA {
      dense_rows[i] = strip_.dense.data + columns[i] * strip_.dense.stride;
    });
  }

  // Calls process(first entry, array of dense rows) for each complete group of entries in [e, end).
  template <int kGroupSize, class Process>
  JAXOPS_INLINE void ForEachGroup(int64_t& e, int64_t end, const Process& process) const {
#pragma GCC unroll 1
    for (; e + kGroupSize <= end; e += kGroupSize) {
      PrefetchStream(strip_.columns + e);
      const std::byte* dense_rows[kGroupSize];
      GetDenseRows(e, dense_rows);
      process(e, dense_rows);
    }
  }

  // When dense rows miss the cache, the hardware prefetcher also falls behind on sequential reads.
  JAXOPS_INLINE void PrefetchStream(const void* next) const {
    if constexpr (kPrefetch == PrefetchMode::kAllLines) Prefetch(next, 1024);
  }

  // For Rows or ConstRows that are accessed sequentially. The hardware prefetcher suffices when the
  // sparse rows are short.
  template <class AnyRows>
  JAXOPS_INLINE void PrefetchRowsAhead(AnyRows rows, int64_t current) const {
    constexpr bool kAreWritten = std::is_same_v<AnyRows, Rows>;
    // A store miss stalls nothing, but a load miss stalls a whole sparse row.
    if ((kPrefetch == PrefetchMode::kAllLines || (!kAreWritten && kLineCount > 1)) &&
        !has_short_rows_) {
      PrefetchLines<kAreWritten>(ComputeOpaqueAddress(rows.data, (current + 4) * rows.stride));
    }
  }

 private:
  static constexpr int kLineBytes = 64;
  static constexpr int kLineCount =
      (kVectorCount * N * E::kStoredBytes + kLineBytes - 1) / kLineBytes;

  template <bool kForWriting>
  static JAXOPS_INLINE void PrefetchLines(const void* row) {
    constexpr int kStep = kPrefetchesAlternateLines ? 2 : 1;
    Unroll<(kLineCount + kStep - 1) / kStep>(
        [&](auto i) JAXOPS_LAMBDA { Prefetch<kForWriting>(row, i * kStep * kLineBytes); });
  }

  // `column` is not bounds-checked yet, which is safe because a prefetch never faults.
  JAXOPS_INLINE void PrefetchRow(uint64_t column) const {
    const void* const row = ComputeOpaqueAddress(strip_.dense.data, column * strip_.dense.stride);
    PrefetchLines<false>(row);
    // An unaligned strip of several vectors may span one more cache line.
    if constexpr (kPrefetchesAlternateLines ? kLineCount > 1 && kLineCount % 2 == 1
                                            : kVectorCount > 1) {
      Prefetch(row, (last_dense_lane_ + N) * E::kStoredBytes - 1);
    }
  }

  const Strip strip_;
  const int64_t last_lane_;
  const int64_t last_dense_lane_;
  const bool has_short_rows_ = CountEntries(strip_) < 3 * strip_.row_count;
};

// Calls kernel.operator()<Reader>() with the StripReader that matches `strip`. kReducedPrefetch is
// the mode for a strip with `prefetches_alternate_lines`. If it is kNone, no strip is prefetched.
template <class E, int kVectorLimit, PrefetchMode kReducedPrefetch = PrefetchMode::kAllLines,
          class Kernel>
JAXOPS_INLINE void DispatchReader(const Strip& strip, const Kernel& kernel) {
  const int64_t lanes = strip.width * E::kParts;
  DispatchLaneCount<E::kParts, E::kLanes>(lanes, [&]<int N>(Int<N>) {
    // A narrower vector is used only for a strip that is shorter than two of them.
    constexpr int kLimit = N == E::kLanes ? kVectorLimit : N == E::kParts ? 1 : 2;
    constexpr bool kMayPrefetch = kReducedPrefetch != PrefetchMode::kNone &&
                                  kLimit * N * E::kStoredBytes > kMaxBytesWithoutPrefetch;
    Unroll<kLimit>([&]<int V>(Int<V>) JAXOPS_LAMBDA {
      if ((lanes + N - 1) / N != V + 1) return;
      if constexpr (kMayPrefetch) {
        if (strip.prefetch_distance > 0) {
          return strip.prefetches_alternate_lines
                     ? kernel.template operator()<StripReader<E, N, V + 1, kReducedPrefetch>>()
                     : kernel.template
                       operator()<StripReader<E, N, V + 1, PrefetchMode::kAllLines>>();
        }
      }
      kernel.template operator()<StripReader<E, N, V + 1, PrefetchMode::kNone>>();
    });
  });
}

}  // namespace jaxops::cpu::JAXOPS_ISA
