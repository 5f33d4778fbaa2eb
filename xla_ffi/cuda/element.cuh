// The element types, vectors of them, and dispatch on a dtype.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "xla_ffi/cuda/plan.h"

namespace jaxops::cuda {

template <class Real>
struct alignas(2 * sizeof(Real)) Complex {
  Real real, imag;

  __device__ friend Complex operator+(Complex a, Complex b) {
    return {a.real + b.real, a.imag + b.imag};
  }
  __device__ friend Complex operator*(Complex a, Complex b) {
    return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
  }
};

// Half precision is summed in float32 and rounded once.
template <class T>
using AccumulatorType = std::conditional_t<sizeof(T) == 2, float, T>;

template <class T>
concept Ordered = std::is_arithmetic_v<AccumulatorType<T>>;

template <class T>
concept RealFloating = std::is_floating_point_v<AccumulatorType<T>>;

template <class T>
__device__ AccumulatorType<T> ToAccumulator(T value) {
  return static_cast<AccumulatorType<T>>(value);
}

template <class T>
__device__ bool IsZero(T value) {
  return value == 0;
}

template <class Real>
__device__ bool IsZero(Complex<Real> value) {
  return value.real == 0 && value.imag == 0;
}

template <class T>
__device__ T ScaleValue(T factor, T value) {
  return factor * value;
}

// Skipping a zero part keeps 1 * inf from turning into NaN.
template <class Real>
__device__ Complex<Real> ScaleValue(Complex<Real> factor, Complex<Real> value) {
  if (factor.imag != 0) return factor * value;
  return {factor.real * value.real, factor.real * value.imag};
}

template <class T, int kLength>
struct alignas(kLength * sizeof(T) < kVectorBytes ? kLength * sizeof(T) : kVectorBytes)
    AlignedVector {
  T elements[kLength];

  __device__ T& operator[](int i) { return elements[i]; }
  __device__ const T& operator[](int i) const { return elements[i]; }

  template <class To>
  __device__ AlignedVector<To, kLength> Convert() const {
    AlignedVector<To, kLength> converted;
#pragma unroll
    for (int i = 0; i < kLength; ++i) converted[i] = static_cast<To>(elements[i]);
    return converted;
  }
};

// The widest built-in type in which a T can be moved.
template <class T>
using WordType =
    std::conditional_t<alignof(T) == 16, uint4,
                       std::conditional_t<alignof(T) == 8, uint2,
                                          std::conditional_t<alignof(T) == 4, uint32_t, uint16_t>>>;

// Makes the compiler compute `pointer` here, as one value. It otherwise moves the arithmetic into
// each predicated load, where it takes five instructions and reloads the kernel's parameters.
template <class T>
__device__ T* MaterializeAddress(T* pointer) {
#ifdef __CUDA_ARCH__
  asm("" : "+l"(pointer));
#endif
  return pointer;
}

// Reads memory that no thread of the kernel writes, or returns `fallback` without reading.
template <class T>
__device__ T LoadReadOnly(const T* source, bool is_active = true, T fallback = {}) {
  constexpr int kWordCount = sizeof(T) / sizeof(WordType<T>);
  WordType<T> words[kWordCount];
  memcpy(words, &fallback, sizeof(T));
  source = MaterializeAddress(source);
#pragma unroll
  for (int i = 0; i < kWordCount; ++i) {
    if (is_active) words[i] = __ldg(reinterpret_cast<const WordType<T>*>(source) + i);
  }
  T value;
  memcpy(&value, words, sizeof(T));
  return value;
}

// Marks the line as the first to evict, so that results do not displace the operand from L2.
template <class T>
__device__ void StoreStreaming(T* target, const T& value) {
  constexpr int kWordCount = sizeof(T) / sizeof(WordType<T>);
  WordType<T> words[kWordCount];
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (int i = 0; i < kWordCount; ++i) __stcs(reinterpret_cast<WordType<T>*>(target) + i, words[i]);
}

// Calls f.operator()<T>() with the element type. Integers are unsigned, so that overflow wraps as
// it does in XLA.
template <class F>
void DispatchDType(DType dtype, const F& f) {
  switch (dtype) {
    case DType::kF16:
      return f.template operator()<__half>();
    case DType::kBF16:
      return f.template operator()<__nv_bfloat16>();
    case DType::kF32:
      return f.template operator()<float>();
    case DType::kF64:
      return f.template operator()<double>();
    case DType::kC64:
      return f.template operator()<Complex<float>>();
    case DType::kC128:
      return f.template operator()<Complex<double>>();
    case DType::kS32:
      return f.template operator()<uint32_t>();
    case DType::kS64:
      return f.template operator()<uint64_t>();
  }
}

// Calls f.operator()<T, V>() with the plan's element type and vector length.
template <class F>
void DispatchVector(const Plan& plan, const F& f) {
  DispatchDType(plan.size.dtype, [&]<class T>() {
    if constexpr (RealFloating<T>) {
      if (plan.vector_length > 1) return f.template operator()<T, kVectorBytes / sizeof(T)>();
    }
    f.template operator()<T, 1>();
  });
}

// Calls f.operator()<T, V, N>(), where N is the plan's vectors_per_lane.
template <class F>
void DispatchVectorsPerLane(const Plan& plan, const F& f) {
  DispatchVector(plan, [&]<class T, int V>() {
    if constexpr (V > 1) {
      if (plan.vectors_per_lane == 2) return f.template operator()<T, V, 2>();
    }
    f.template operator()<T, V, 1>();
  });
}

}  // namespace jaxops::cuda
