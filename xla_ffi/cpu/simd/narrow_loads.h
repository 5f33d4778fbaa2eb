// Narrow SpMM that loads each dense row with a scalar load.
#pragma once

#include "xla_ffi/cpu/simd/elementwise.h"
#include "xla_ffi/cpu/simd/narrow_block.h"

namespace jaxops::cpu::JAXOPS_ISA {

template <class Block>
class ScalarLoads {
  using T = typename Block::Scalar;
  using Row = typename Block::Row;
  static constexpr int kWidth = Block::kWidth;
  using FourRows = Vector<T, 4 * kWidth>;
  // A Row as one scalar.
  using RowWord = std::conditional_t<sizeof(Row) == 4, float, double>;

 public:
  // SpmmShortRows is used up to this mean row length times width.
  static constexpr int kMaxShortRowElements = 16;

  template <bool kHasInodes>
  [[gnu::noinline]] static void SpmmLongRows(const Block block) {
    CheckColumns(block);
    block.template ForEachInode<kHasInodes>(
        [&]<int kRowCount>(Int<kRowCount>, int64_t r) JAXOPS_LAMBDA {
          int64_t e = block.GetRowStart(r);
          const int64_t end = block.GetRowStart(r + 1), length = end - e;
          if (block.is_streamed) PrefetchMatrix<32 * kRowCount>(block, e);
          FourRows sums[kRowCount] = {};
          for (; e + 4 < end; e += 4) AccumulateFourEntries(block, e, length, sums);
          // A remainder loop would be mispredicted, so the last four entries overlap others and are
          // masked.
          static_assert(kMaxShortRowElements >= 4 * kWidth,
                        "the block must have at least four entries");
          const int64_t first = end < 4 ? 0 : end - 4;
          FourRows last[kRowCount] = {};
          AccumulateFourEntries(block, first, length, last);
          Unroll<kRowCount>([&](auto i) JAXOPS_LAMBDA {
            AccumulateMasked(last[i], e - first, end - first, sums[i]);
            StoreRaw(block.out + (r + i) * sizeof(Row), SumFourRows(sums[i]));
          });
        });
  }

  // Stores each entry's value times its dense row.
  static JAXOPS_INLINE void StoreTerms(const Block& block, std::byte* terms) {
    CheckColumns(block);
    const int64_t entry_count = block.GetRowStart(block.row_count);
    int64_t e = 0;
    for (; e + 16 <= entry_count; e += 16) {
      PrefetchMatrix<16>(block, e);
      Unroll<4>([&](auto i) JAXOPS_LAMBDA {
        FourRows four[1] = {};
        AccumulateFourEntries(block, e + 4 * i, 0, four);
        __builtin_memcpy(terms + (e + 4 * i) * sizeof(Row), four, sizeof(four));
      });
    }
    // Adding to zero turns -0 into 0, as above.
    for (; e < entry_count; ++e)
      StoreRaw(terms + e * sizeof(Row), Row{} + ComputeTerm(block, e, e));
  }

 private:
  // One pass over the columns is faster than a branch per entry in a narrow product.
  static JAXOPS_INLINE void CheckColumns(const Block& block) {
    const int64_t entry_count = block.GetRowStart(block.row_count);
    if (entry_count > 0 && FindMaxIndex(block.columns, entry_count) >= block.dense_row_count) {
      ThrowInvalidIndex();
    }
  }

  static JAXOPS_INLINE Row ComputeTerm(const Block& block, int64_t entry, int64_t value_index) {
    return block.values[value_index] *
           LoadRaw<Row>(block.dense + block.columns[entry] * sizeof(Row));
  }

  // Adds the terms of four entries, for each row of an i-node whose values are `length` apart.
  template <int kRowCount>
  static JAXOPS_INLINE void AccumulateFourEntries(const Block& block, int64_t e, int64_t length,
                                                  FourRows (&sums)[kRowCount]) {
    uint64_t columns[4];
    LoadColumns(block.columns + e, columns);
    const auto load_row = [&](int i) JAXOPS_LAMBDA {
      return LoadRaw<RowWord>(block.dense + columns[i] * sizeof(Row));
    };
    const Vector<RowWord, 4> dense_rows = {load_row(0), load_row(1), load_row(2), load_row(3)};
    Unroll<kRowCount>([&](auto r) JAXOPS_LAMBDA {
      Vector<T, 4> v;
      __builtin_memcpy(&v, block.values + e + r * length, sizeof(v));
      if constexpr (kWidth == 1) {
        sums[r] += v * dense_rows;
      } else {
        sums[r] += __builtin_shufflevector(v, v, 0, 0, 1, 1, 2, 2, 3, 3) * (FourRows)dense_rows;
      }
    });
  }

  // Adds the terms [first, end) of four. Compilers would scalarize a comparison of this width.
  static JAXOPS_INLINE void AccumulateMasked(const FourRows& terms, int64_t first, int64_t end,
                                             FourRows& sums) {
    static constexpr LaneIndex<RowWord> kMaskTable[] = {0, 0, 0, 0, -1, -1, -1, -1};
    using Mask = Vector<LaneIndex<RowWord>, 4>;
    Mask from_first, from_end;
    __builtin_memcpy(&from_first, kMaskTable + 4 - first, sizeof(Mask));
    __builtin_memcpy(&from_end, kMaskTable + 4 - end, sizeof(Mask));
    sums += (FourRows)((Mask)terms & from_first & ~from_end);
  }

  static JAXOPS_INLINE Row SumFourRows(const FourRows& sums) {
    Row rows[4];
    __builtin_memcpy(rows, &sums, sizeof(rows));
    return (rows[0] + rows[2]) + (rows[1] + rows[3]);
  }

  // A narrow product is bound by the bandwidth of reading the matrix.
  template <int kEntryCount>
  static JAXOPS_INLINE void PrefetchMatrix(const Block& block, int64_t e) {
    constexpr int kLineBytes = 64, kValuePrefetchBytes = 8192;
    // The next block's columns, which CheckColumns reads all at once.
    Unroll<kEntryCount * sizeof(int32_t) / kLineBytes>([&](auto line) JAXOPS_LAMBDA {
      Prefetch(block.columns + e, sizeof(int32_t[kMaxBlockEntries]) + line * kLineBytes);
    });
    Unroll<kEntryCount * sizeof(T) / kLineBytes>([&](auto line) JAXOPS_LAMBDA {
      Prefetch(block.values + e, kValuePrefetchBytes + line * kLineBytes);
    });
  }
};

}  // namespace jaxops::cpu::JAXOPS_ISA
