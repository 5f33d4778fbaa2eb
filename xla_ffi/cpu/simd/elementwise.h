// Elementwise passes around the products: checking, converting, scaling and copying rows.
#pragma once

#include "xla_ffi/cpu/kernels.h"
#include "xla_ffi/cpu/simd/element.h"

namespace jaxops::cpu::JAXOPS_ISA {

template <class E, class F>
JAXOPS_INLINE void ForEachElementVector(int64_t element_count, const F& f) {
  ForEachVector<E::kParts, E::kLanes>(element_count * E::kParts, f);
}

template <class E, int N>
JAXOPS_INLINE auto LoadSums(const std::byte* sums, int64_t lane) {
  return LoadRaw<Vector<typename E::Sum, N>>(sums + lane * E::kSumBytes);
}

inline uint32_t FindMaxIndex(const int32_t* indices, int64_t count) {
  uint32_t maximum = 0;
  for (int64_t i = 0; i < count; ++i) {
    maximum = static_cast<uint32_t>(indices[i]) > maximum ? indices[i] : maximum;
  }
  return maximum;
}

template <class E>
void Widen(const std::byte* elements, std::byte* sums, int64_t count) {
  ForEachElementVector<E>(count, [&]<int N>(Int<N>, int64_t lane) JAXOPS_LAMBDA {
    StoreRaw(sums + lane * E::kSumBytes, E::template Load<N>(elements + lane * E::kStoredBytes));
  });
}

template <class E>
void Add(const std::byte* sums, std::byte* total, int64_t width) {
  ForEachElementVector<E>(width, [&]<int N>(Int<N>, int64_t lane) JAXOPS_LAMBDA {
    StoreRaw(total + lane * E::kSumBytes, LoadSums<E, N>(total, lane) + LoadSums<E, N>(sums, lane));
  });
}

// A real or complex scalar.
template <class E>
struct ScaleFactor {
  typename E::Sum real = 0;
  typename E::Sum imag = 0;

  explicit ScaleFactor(const std::byte* scalar) : real(LoadSums<E, 1>(scalar, 0)) {
    if constexpr (E::kParts == 2) imag = LoadSums<E, 1>(scalar, 1);
  }

  template <int N>
  JAXOPS_INLINE auto Multiply(Vector<typename E::Sum, N> v) const {
    if constexpr (E::kParts == 2) {
      // Skipping a zero part keeps 1 * inf from turning into NaN.
      if (imag != 0) return real * v + imag * MultiplyByI<E, N>(v);
    }
    return real * v;
  }
};

template <class E>
void ApplyEpilogue(ConstRows sums, Rows out, int64_t row_count, int64_t width, Scaling scaling) {
  // Contiguous rows are processed as one long row, which fills the vectors.
  const int64_t lanes = width * E::kParts;
  if (sums.stride == lanes * E::kSumBytes && out.stride == lanes * E::kStoredBytes) {
    width *= row_count;
    row_count = 1;
  }
  const auto transform = [&](const auto& compute_result) JAXOPS_LAMBDA {
    for (int64_t r = 0; r < row_count; ++r, sums.data += sums.stride, out.data += out.stride) {
      ForEachElementVector<E>(width, [&]<int N>(Int<N> n, int64_t lane) JAXOPS_LAMBDA {
        std::byte* result = out.data + lane * E::kStoredBytes;
        E::template Store<N>(result, compute_result(n, LoadSums<E, N>(sums.data, lane), result));
      });
    }
  };
  if (!scaling.alpha) return transform([](auto, auto sum, auto) JAXOPS_LAMBDA { return sum; });

  const ScaleFactor<E> alpha(scaling.alpha);
  const ScaleFactor<E> beta(scaling.beta);
  const bool reads_out = beta.real != 0 || beta.imag != 0;
  transform([&]<int N>(Int<N>, auto sum, const std::byte* previous_out) JAXOPS_LAMBDA {
    sum = alpha.template Multiply<N>(sum);
    return reads_out ? sum + beta.template Multiply<N>(E::template Load<N>(previous_out)) : sum;
  });
}

template <class E>
void Copy(ConstRows from, Rows to, int64_t row_count, int64_t width) {
  using Stored = typename E::Stored;
  for (int64_t r = 0; r < row_count; ++r, from.data += from.stride, to.data += to.stride) {
    ForEachElementVector<E>(width, [&]<int N>(Int<N>, int64_t lane) JAXOPS_LAMBDA {
      const int64_t offset = lane * E::kStoredBytes;
      StoreRaw(to.data + offset, LoadRaw<Vector<Stored, N>>(from.data + offset));
    });
  }
}

}  // namespace jaxops::cpu::JAXOPS_ISA
