// Transposes dense blocks in squares of 16 bytes a side, within which shuffles are cheapest.
#pragma once

#include "xla_ffi/cpu/kernels.h"
#include "xla_ffi/cpu/simd/vector.h"

namespace jaxops::cpu::JAXOPS_ISA {

// Interleaves the lanes of a and b, from lane kFirst of each.
template <int N, int kFirst, class V>
JAXOPS_INLINE V Interleave(V a, V b) {
  return [&]<int... I>(std::integer_sequence<int, I...>) JAXOPS_LAMBDA {
    return __builtin_shufflevector(a, b, (kFirst + I / 2 + I % 2 * N)...);
  }(std::make_integer_sequence<int, N>());
}

// Interleaving row i with row i + N / 2, repeated log2(N) times, transposes N rows.
template <int N, int kRounds, class V>
JAXOPS_INLINE void InterleaveRows(V (&rows)[N]) {
  if constexpr (kRounds > 1) {
    V interleaved[N];
    Unroll<N>([&]<int I>(Int<I>) JAXOPS_LAMBDA {
      interleaved[I] = Interleave<N, I % 2 * N / 2>(rows[I / 2], rows[I / 2 + N / 2]);
    });
    Unroll<N>([&](auto i) JAXOPS_LAMBDA { rows[i] = interleaved[i]; });
    InterleaveRows<N, kRounds / 2>(rows);
  }
}

template <int kBytes>
void SwapAxes(ConstRows from, Rows to, int64_t row_count, int64_t column_count) {
  using Lane = std::conditional_t<kBytes == 2, uint16_t,
                                  std::conditional_t<kBytes == 4, uint32_t, uint64_t>>;
  constexpr int N = 16 / kBytes;
  using SquareRow = Vector<Lane, 16 / sizeof(Lane)>;
  const auto get_source = [&](int64_t r, int64_t c) {
    return from.data + r * from.stride + c * kBytes;
  };
  const auto get_target = [&](int64_t r, int64_t c) {
    return to.data + c * to.stride + r * kBytes;
  };

  if (row_count < N || column_count < N) {
    for (int64_t r = 0; r < row_count; ++r) {
      for (int64_t c = 0; c < column_count; ++c) {
        __builtin_memcpy(get_target(r, c), get_source(r, c), kBytes);
      }
    }
    return;
  }
  // The last square in each direction overlaps the previous one.
  const auto swap_square = [&](int64_t r, int64_t c) JAXOPS_LAMBDA {
    r = r < row_count - N ? r : row_count - N;
    c = c < column_count - N ? c : column_count - N;
    SquareRow square[N];
    Unroll<N>([&](auto i) JAXOPS_LAMBDA { square[i] = LoadRaw<SquareRow>(get_source(r + i, c)); });
    InterleaveRows<N, N>(square);
    Unroll<N>([&](auto i) JAXOPS_LAMBDA { StoreRaw(get_target(r, c + i), square[i]); });
  };
  // The inner loop follows the rows with the larger stride, since few of those fit in cache at
  // once.
  if (from.stride >= to.stride) {
    for (int64_t r = 0; r < row_count; r += N) {
      for (int64_t c = 0; c < column_count; c += N) swap_square(r, c);
    }
  } else {
    for (int64_t c = 0; c < column_count; c += N) {
      for (int64_t r = 0; r < row_count; r += N) swap_square(r, c);
    }
  }
}

}  // namespace jaxops::cpu::JAXOPS_ISA
