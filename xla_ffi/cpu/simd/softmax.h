// Softmax over each row's entries, and its derivative. Most rows fit in one vector, so there is no
// scalar tail: loads and stores overrun a row's end, and the next row overwrites the excess.
#pragma once

#include <limits>

#include "xla_ffi/cpu/kernels.h"
#include "xla_ffi/cpu/simd/element.h"
#include "xla_ffi/cpu/simd/exp.h"

namespace jaxops::cpu::JAXOPS_ISA {

// Reduces all N lanes, and returns the result in every lane.
template <int N, int kDistance = N / 2, class V, class Combine>
JAXOPS_INLINE V ReduceLanes(V v, const Combine& combine) {
  if constexpr (kDistance == 0) {
    return v;
  } else {
    return ReduceLanes<N, kDistance / 2>(combine(v, SwapLanes<N, kDistance>(v)), combine);
  }
}

// One row's entries, as vectors at byte offsets.
template <class T>
class RowEntries {
 public:
  static constexpr int N = NativeElement<T>::kLanes;
  using V = Vector<T, N>;

  RowEntries(const int32_t* row_starts, int64_t row)
      : begin_(int64_t{row_starts[row] - row_starts[0]} * sizeof(T)),
        end_(int64_t{row_starts[row + 1] - row_starts[0]} * sizeof(T)) {}

  template <class F>
  JAXOPS_INLINE void ForEach(const F& f) const {
    int64_t offset = begin_;
    do f(offset);
    while ((offset += sizeof(V)) < end_);
  }

  // Reduces the lanes of term(offset) that lie within the row, and returns the result in every
  // lane.
  template <class Term, class Combine>
  JAXOPS_INLINE V Reduce(T identity, const Term& term, const Combine& combine) const {
    // Two-level reduction bounds the rounding error of a long row.
    constexpr int kVectorsPerPartial = 256;
    V total = V{} + identity, partial = total;
    int count = 0;
    ForEach([&](int64_t offset) JAXOPS_LAMBDA {
      const V combined = combine(partial, term(offset));
      const auto remaining_lanes = static_cast<LaneIndex<T>>((end_ - offset) / sizeof(T));
      partial = MakeLaneIndices<T, N>() < remaining_lanes ? combined : partial;
      if (__builtin_expect(++count % kVectorsPerPartial == 0, 0)) {
        total = combine(total, partial);
        partial = V{} + identity;
      }
    });
    return ReduceLanes<N>(combine(total, partial), combine);
  }

  template <class Term>
  JAXOPS_INLINE V Sum(const Term& term) const {
    return Reduce(0, term, [](V a, V b) JAXOPS_LAMBDA { return a + b; });
  }

 private:
  const int64_t begin_, end_;
};

template <class T>
void Softmax(int64_t row_count, const int32_t* row_starts, const std::byte* values,
             std::byte* out) {
  using Row = RowEntries<T>;
  using V = typename Row::V;
  // With a finite maximum, the exponentials of a row of -inf are 0 and not NaN.
  constexpr T kLowest = std::numeric_limits<T>::lowest();
  for (int64_t r = 0; r < row_count; ++r) {
    const Row row(row_starts, r);
    const auto load_values = [&](int64_t offset)
                                 JAXOPS_LAMBDA { return LoadRaw<V>(values + offset); };
    const V maximum =
        row.Reduce(kLowest, load_values, [](V a, V b) JAXOPS_LAMBDA { return b > a ? b : a; });
    const V total = row.Sum([&](int64_t offset) JAXOPS_LAMBDA {
      const V power = ComputeNonPositiveExp<T, Row::N>(load_values(offset) - maximum);
      StoreRaw(out + offset, power);
      return power;
    });
    const V divisor = total == 0 ? V{} + 1 : total;
    row.ForEach([&](int64_t offset)
                    JAXOPS_LAMBDA { StoreRaw(out + offset, LoadRaw<V>(out + offset) / divisor); });
  }
}

template <class T>
void SoftmaxTangent(int64_t row_count, const int32_t* row_starts, const std::byte* weights,
                    const std::byte* tangents, std::byte* out) {
  using V = typename RowEntries<T>::V;
  const auto load_weighted = [&](int64_t offset) JAXOPS_LAMBDA {
    return LoadRaw<V>(weights + offset) * LoadRaw<V>(tangents + offset);
  };
  for (int64_t r = 0; r < row_count; ++r) {
    const RowEntries<T> row(row_starts, r);
    const V total = row.Sum(load_weighted);
    row.ForEach([&](int64_t offset) JAXOPS_LAMBDA {
      StoreRaw(out + offset, load_weighted(offset) - LoadRaw<V>(weights + offset) * total);
    });
  }
}

}  // namespace jaxops::cpu::JAXOPS_ISA
