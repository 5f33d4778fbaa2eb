// The softmax from one pass that reduces a row to a total, and one that maps each value with it.
#pragma once

#include <cuda_runtime.h>

#include <cmath>

namespace jaxops::cuda {

template <class T>
struct OnlineSoftmax {
  // The sum of exp(value - maximum). Where that is 0, `maximum` has no meaning.
  struct alignas(2 * sizeof(T)) Total {
    T maximum, sum;
  };

  __device__ static Total ToTotal(T value) {
    // Infinity makes the sum NaN, as exp(inf - inf) would.
    return {value, value == -INFINITY ? 0 : 1 + (value - value)};
  }

  __device__ static Total Combine(Total a, Total b) {
    if (a.sum == 0) return b;
    if (b.sum == 0) return a;
    const Total high = a.maximum > b.maximum ? a : b, low = a.maximum > b.maximum ? b : a;
    return {high.maximum, high.sum + low.sum * exp(low.maximum - high.maximum)};
  }

  __device__ static T Map(T value, Total total) {
    return total.sum == 0 ? 0 : exp(value - total.maximum) / total.sum;
  }
};

}  // namespace jaxops::cuda
