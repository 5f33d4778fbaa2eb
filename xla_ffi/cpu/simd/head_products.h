// The two inner loops of attention, for a group of G heads: a sum along the width for each entry,
// and a sum over the entries of each node. Numbers for each entry and head are stored as
// [entry][G], so that one vector holds an entry's heads.
#pragma once

#include "xla_ffi/cpu/simd/horizontal_sum.h"

namespace jaxops::cpu::JAXOPS_ISA {

template <class T>
inline constexpr int kLaneCount = kVectorBytes / sizeof(T);

template <int N, class T>
JAXOPS_INLINE Vector<T, N> LoadElements(const T* from) {
  return LoadRaw<Vector<T, N>>(reinterpret_cast<const std::byte*>(from));
}

template <class T, class V>
JAXOPS_INLINE void StoreElements(T* to, V vector) {
  StoreRaw(reinterpret_cast<std::byte*>(to), vector);
}

JAXOPS_INLINE void PrefetchLine(const void* address) { __builtin_prefetch(address); }

// The part of each row of an array that belongs to the group of heads.
template <class T>
struct HeadRows {
  T* data;
  int64_t stride;  // In elements.

  JAXOPS_INLINE T* GetRow(int64_t index) const { return data + index * stride; }
};

// The row that each entry selects.
template <class T>
struct GatheredRows : HeadRows<T> {
  const int32_t* indices;
  int64_t prefetch_distance;

  JAXOPS_INLINE const T* GetEntryRow(int64_t entry) const { return this->GetRow(indices[entry]); }
  JAXOPS_INLINE const T* GetLaterRow(int64_t entry) const {
    return GetEntryRow(entry + prefetch_distance);
  }
};

template <class T>
struct AdditiveScore {
  const T* weights;  // [G, width]
  T negative_slope;
};

// Calls f(Int<N>) with the widest vector that fits in `width`, or with a scalar.
template <class T, class F>
JAXOPS_INLINE void DispatchWidth(int64_t width, const F& f) {
  constexpr int kMinLaneCount = 16 / sizeof(T);
  if (width < kMinLaneCount) return f(Int<1>());
  DispatchLaneCount<kMinLaneCount, kLaneCount<T>>(width, f);
}

// out[g] = the sum of the lanes of partials[g].
template <int N, int G, class T, class V>
JAXOPS_INLINE void StoreHeadSums(const V (&partials)[G], T* out) {
  if constexpr (N <= G) {
    Unroll<G / N>([&](auto i) JAXOPS_LAMBDA {
      StoreElements(out + i * N, ComputeHorizontalSums<N>(partials + i * N));
    });
  } else if constexpr (G == 1) {
    *out = FoldHalves<N, 1>(partials[0]);
  } else {
    V sums = ComputeHorizontalSums<N, 1, G>(partials);
    for (int count = G; count < N; count *= 2) {
      sums = AddPairs<N, N, kLanesPer128Bits<V, N>>(sums, sums);
    }
    __builtin_memcpy(out, &sums, G * sizeof(T));
  }
}

// out[entry][g] = own . gathered, or weights . leaky_relu(own + gathered) if kIsAdditive. Every
// pass runs the same instructions on these commutative operands, and so gets the same scores.
template <bool kIsAdditive, int G, int N, class T>
[[gnu::noinline]] void SumAlongWidth(int64_t entry_count, int64_t width,
                                     const GatheredRows<T>& own_rows,
                                     const GatheredRows<T>& gathered_rows, AdditiveScore<T> score,
                                     T* out) {
  using V = Vector<T, N>;
  const GatheredRows<T> owners = own_rows, neighbors = gathered_rows;
  const auto compute_term = [&]<int M>(Int<M>, const T* own, const T* gathered,
                                       int64_t offset) JAXOPS_LAMBDA {
    const auto a = LoadElements<M>(own + offset), b = LoadElements<M>(gathered + offset);
    if constexpr (kIsAdditive) {
      const auto sum = a + b;
      return LoadElements<M>(score.weights + offset) *
             (sum >= 0 ? sum : sum * score.negative_slope);
    } else {
      return a * b;
    }
  };
  if (N > 1 && width == N) {
    // Constant offsets halve the instruction count.
    for (int64_t entry = 0; entry < entry_count; ++entry, out += G) {
      V terms[G];
      Unroll<G>([&](auto g) JAXOPS_LAMBDA {
        PrefetchLine(neighbors.GetLaterRow(entry) + g * N);
        terms[g] =
            compute_term(Int<N>(), owners.GetEntryRow(entry), neighbors.GetEntryRow(entry), g * N);
      });
      StoreHeadSums<N>(terms, out);
    }
    return;
  }
  for (int64_t entry = 0; entry < entry_count; ++entry, out += G) {
    const T* const own = owners.GetEntryRow(entry);
    const T* const gathered = neighbors.GetEntryRow(entry);
    const T* const later = neighbors.GetLaterRow(entry);
    if constexpr (N == 1) {
      PrefetchLine(later);
      if (width == 1) {
        StoreElements(out, compute_term(Int<G>(), own, gathered, 0));
        continue;
      }
    }
    V partials[G] = {};
    int64_t first = 0;
    for (; first + N <= width; first += N) {
      Unroll<G>([&](auto g) JAXOPS_LAMBDA {
        if constexpr (N > 1) PrefetchLine(later + g * width + first);
        partials[g] += compute_term(Int<N>(), own, gathered, g * width + first);
      });
    }
    if constexpr (N > 1) {
      if (first < width) {
        // The last vector overlaps the one before it.
        const auto is_new = MakeLaneIndices<T, N>() >= LaneIndex<T>(first + N - width);
        Unroll<G>([&](auto g) JAXOPS_LAMBDA {
          partials[g] += is_new ? compute_term(Int<N>(), own, gathered, (g + 1) * width - N) : V{};
        });
      }
    }
    StoreHeadSums<N>(partials, out);
  }
}

// What an entry's coefficient multiplies.
enum class Factor {
  kRow,        // The gathered row.
  kFiniteRow,  // The same, but a coefficient of 0 gives 0 even if the row is infinite.
  kSlope,      // The derivative of leaky_relu at own + gathered.
};

// out[node][g] = carries[g] * out[node][g] + the sum of coefficients[entry][g] * factor.
template <class T>
struct EntrySum {
  int64_t node_count;
  const int32_t* node_starts;
  int64_t width;
  const T* coefficients;
  GatheredRows<T> gathered;
  HeadRows<T> own, out;
  HeadRows<T> later_rows;  // An array of this width that the next block reads by node.
  const T* carries;        // If null, `out` is overwritten.
  T negative_slope;
};

template <Factor kFactor, int N, class T, class Coefficient>
JAXOPS_INLINE Vector<T, N> AddTerm(Vector<T, N> sum, Coefficient coefficient, const T* own,
                                   const T* gathered, T negative_slope) {
  using V = Vector<T, N>;
  const V coefficients = coefficient - V{}, row = LoadElements<N>(gathered);
  if constexpr (kFactor == Factor::kRow) {
    return sum + coefficients * row;
  } else if constexpr (kFactor == Factor::kFiniteRow) {
    return sum + coefficients * (coefficients != 0 ? row : V{});
  } else {
    return sum + coefficients * (LoadElements<N>(own) + row >= 0 ? V{} + 1 : negative_slope - V{});
  }
}

// Computes K vectors of each node from the element `first` on: one of each head if K == G, and
// otherwise consecutive ones of the only head. The first `overlap` lanes already hold results.
template <Factor kFactor, int G, int K, int N, class T>
[[gnu::noinline]] void SumEntryVectors(const EntrySum<T>& arguments, int64_t first,
                                       int64_t overlap) {
  using V = Vector<T, N>;
  const EntrySum<T> sum = arguments;
  const int64_t step = K == G ? sum.width : N;
  int64_t entry = 0;
  for (int64_t node = 0; node < sum.node_count; ++node) {
    const T* const own = sum.own.GetRow(node) + first;
    V totals[K] = {};
    for (const int64_t end = sum.node_starts[node + 1]; entry < end; ++entry) {
      const T* const gathered = sum.gathered.GetEntryRow(entry) + first;
      const T* const later = sum.gathered.GetLaterRow(entry) + first;
      Unroll<K>([&](auto k) JAXOPS_LAMBDA {
        if constexpr (kFactor == Factor::kRow) PrefetchLine(later + k * step);
        totals[k] = AddTerm<kFactor, N>(totals[k], sum.coefficients[entry * G + k % G],
                                        own + k * step, gathered + k * step, sum.negative_slope);
      });
    }
    T* const out = sum.out.GetRow(node) + first;
    if (sum.carries || overlap > 0) {
      Unroll<K>([&](auto k) JAXOPS_LAMBDA {
        const V previous = LoadElements<N>(out + k * step);
        if (sum.carries) totals[k] += sum.carries[k % G] * previous;
        totals[k] = MakeLaneIndices<T, N>() >= LaneIndex<T>(overlap) ? totals[k] : previous;
      });
    }
    Unroll<K>([&](auto k) JAXOPS_LAMBDA {
      StoreElements(out + k * step, totals[k]);
      // The hardware prefetcher falls behind on short rows, since each step restarts its stream.
      __builtin_prefetch(out + k * step + sum.node_count * sum.out.stride, 1, 2);
      __builtin_prefetch(sum.later_rows.GetRow(node + sum.node_count) + first + k * step, 0, 2);
    });
  }
}

// For a width of 1, where one vector holds all G heads.
template <Factor kFactor, int G, class T>
void SumEntryScalars(const EntrySum<T>& sum) {
  for (int64_t node = 0, entry = 0; node < sum.node_count; ++node) {
    Vector<T, G> totals = {};
    for (; entry < sum.node_starts[node + 1]; ++entry) {
      totals = AddTerm<kFactor, G>(totals, LoadElements<G>(sum.coefficients + entry * G),
                                   sum.own.GetRow(node), sum.gathered.GetEntryRow(entry),
                                   sum.negative_slope);
    }
    T* const out = sum.out.GetRow(node);
    if (sum.carries) totals += LoadElements<G>(sum.carries) * LoadElements<G>(out);
    StoreElements(out, totals);
  }
}

template <Factor kFactor, int G, class T>
[[gnu::noinline]] void SumEntries(const EntrySum<T>& sum) {
  if (sum.width == 1) return SumEntryScalars<kFactor, G>(sum);
  DispatchWidth<T>(sum.width, [&]<int N>(Int<N>) JAXOPS_LAMBDA {
    int64_t first = 0;
    if constexpr (G == 1 && N == kLaneCount<T>) {
      // One head has too few independent sums to hide the latency of an FMA.
      constexpr int K = 4;
      for (; first + K * N <= sum.width; first += K * N) {
        SumEntryVectors<kFactor, G, K, N>(sum, first, 0);
      }
    }
    for (; first < sum.width; first += N) {
      const int64_t overlap = first + N > sum.width ? first + N - sum.width : 0;
      SumEntryVectors<kFactor, G, G, N>(sum, first - overlap, overlap);
    }
  });
}

}  // namespace jaxops::cpu::JAXOPS_ISA
