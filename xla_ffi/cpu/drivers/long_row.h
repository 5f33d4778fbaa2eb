// Accumulates the results of the segments of a row that is longer than a block.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

#include "xla_ffi/common/reduction.h"
#include "xla_ffi/cpu/runtime/isa.h"

namespace jaxops::cpu {

class LongRowAccumulator {
 public:
  LongRowAccumulator(DType dtype, Reduction reduction, int64_t width)
      : accumulation_dtype_(GetAccumulationDType(dtype)),
        reduction_(reduction),
        width_(width),
        sums_(width * GetByteWidth(accumulation_dtype_)),
        arg_indices_(reduction == Reduction::kSum ? 0 : width) {}

  // Adds a segment's results for the columns [first, first + width).
  void Combine(const std::byte* sums, const int32_t* arg_indices, int64_t first, int64_t width) {
    if (reduction_ == Reduction::kSum) {
      return GetKernels(accumulation_dtype_)
          .add(sums, sums_.data() + first * GetByteWidth(accumulation_dtype_), width);
    }
    switch (accumulation_dtype_) {
      case DType::kF32:
        return CombineMinMax<float>(sums, arg_indices, first, width);
      case DType::kF64:
        return CombineMinMax<double>(sums, arg_indices, first, width);
      case DType::kS32:
        return CombineMinMax<int32_t>(sums, arg_indices, first, width);
      default:
        return CombineMinMax<int64_t>(sums, arg_indices, first, width);
    }
  }

  void Combine(const LongRowAccumulator& other) {
    Combine(other.sums_.data(), other.arg_indices_.data(), 0, width_);
  }

  int64_t width() const { return width_; }
  const std::byte* sums() const { return sums_.data(); }
  const std::vector<int32_t>& arg_indices() const { return arg_indices_; }

 private:
  template <class T>
  void CombineMinMax(const std::byte* sums, const int32_t* arg_indices, int64_t first,
                     int64_t width) {
    for (int64_t i = 0; i < width; ++i) {
      std::byte* const target = sums_.data() + (first + i) * sizeof(T);
      MinMaxState<T> total{{}, arg_indices_[first + i]}, segment{{}, arg_indices[i]};
      std::memcpy(&total.value, target, sizeof(T));
      std::memcpy(&segment.value, sums + i * sizeof(T), sizeof(T));
      total.Combine(segment, reduction_);
      std::memcpy(target, &total.value, sizeof(T));
      arg_indices_[first + i] = total.arg_index;
    }
  }

  DType accumulation_dtype_;
  Reduction reduction_;
  int64_t width_;
  std::vector<std::byte> sums_;
  std::vector<int32_t> arg_indices_;
};

}  // namespace jaxops::cpu
