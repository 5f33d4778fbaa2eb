// Maps a batch onto the grid's z axis. Broadcasting is resolved on the host, so that a thread finds
// its batch element with one multiplication for each buffer.
#pragma once

#include <algorithm>
#include <cstdint>

#include "xla_ffi/cuda/launch.cuh"

namespace jaxops::cuda {

// One array for each block along z.
template <class T>
struct BatchedPointer {
  std::byte* data;
  int64_t stride_bytes;

  __device__ T* Get() const { return reinterpret_cast<T*>(data + blockIdx.z * stride_bytes); }
};

// Batch elements that are evenly spaced in every buffer: a range along one batch dimension.
struct BatchSlice {
  const Batch& batch;
  int64_t first, step, size;
  bool is_last;

  template <class T>
  BatchedPointer<T> Select(const BatchedBuffer& buffer) const {
    std::byte* const data = batch.GetData(buffer, first);
    return {data, size > 1 ? batch.GetData(buffer, first + step) - data : 0};
  }
};

// Calls f(slice) for slices that cover a nonempty batch. They run along its largest dimension.
template <class F>
void ForEachSlice(const Batch& batch, const F& f) {
  int64_t length = 1, step = 1;
  for (int64_t axis = 0, stride = 1; axis < batch.rank; stride *= batch.dims[axis++]) {
    if (batch.dims[axis] > length) length = batch.dims[axis], step = stride;
  }
  const int64_t line_count = batch.size / length;
  for (int64_t line = 0; line < line_count; ++line) {
    const int64_t first = line / step * step * length + line % step;
    for (int64_t offset = 0; offset < length; offset += kMaxGridSize) {
      const int64_t size = std::min(length - offset, kMaxGridSize);
      const bool is_last = line == line_count - 1 && offset + size == length;
      f(BatchSlice{batch, first + offset * step, step, size, is_last});
    }
  }
}

}  // namespace jaxops::cuda
