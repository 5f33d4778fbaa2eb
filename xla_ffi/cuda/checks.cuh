// Checks of untrusted indices that record the first violation. They are too slow for the inner
// loops of a product, which use pattern.cuh.
#pragma once

#include <cstdint>
#include <cstring>

#include "xla_ffi/common/assertions.h"
#include "xla_ffi/common/call.h"
#include "xla_ffi/cuda/launch.cuh"

namespace jaxops::cuda {

// An array of either index type. Each index is read once, so the branch costs less than twice as
// many kernels would.
struct Indices {
  const void* data;
  bool is_int64;

  __device__ static Indices Make(const Call& call, const void* array) {
    return {array, call.index_dtype == DType::kS64};
  }

  __device__ int64_t operator[](int64_t i) const {
    return is_int64 ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
};

// `*failed` starts as 0, and is set by the first check that fails.
struct IndexChecker {
  int32_t* failed;
  Recorder recorder;

  // Only the first thread to fail writes a record, since host memory is slow to reach.
  __device__ bool Require(const IndexCheck& check,
                          SourceLocation location = SourceLocation::GetCurrent()) const {
    if (check.IsSatisfied()) return true;
    if (atomicExch(failed, 1) == 0) recorder.Record(check, location, blockIdx.x, threadIdx.x);
    return false;
  }
};

// Splits a flat index over a batch into the batch element and the index within it.
struct BatchIndex {
  int64_t batch_index;
  int64_t index;

  // 64-bit division is slow, and most calls have one batch element.
  __device__ BatchIndex(int64_t flat, int64_t count_per_element)
      : batch_index(flat < count_per_element ? 0 : flat / count_per_element),
        index(flat - batch_index * count_per_element) {}
};

// A result that an invalid index poisons, over its whole batch.
class PoisonTarget {
 public:
  PoisonTarget() = default;
  PoisonTarget(const Batch& batch, const BatchedBuffer& result, DType dtype)
      : data_(reinterpret_cast<uint16_t*>(result.data)),
        word_count_(batch.size * result.array_bytes / sizeof(uint16_t)) {
    alignas(16) std::byte elements[16];
    for (int64_t i = 0; i < 16 / GetByteWidth(dtype); ++i) PoisonElement(dtype, elements, i);
    std::memcpy(&pattern_, elements, sizeof(pattern_));
  }

  // All threads of the grid must call this.
  __device__ void Fill() const {
    ForEachInGrid(word_count_, [&](int64_t i) { data_[i] = pattern_ >> (i & 3) * 16; });
  }

 private:
  uint16_t* data_ = nullptr;
  int64_t word_count_ = 0;
  uint64_t pattern_ = 0;  // Four words, which repeat.
};

}  // namespace jaxops::cuda
