// One call of a handler: a batch of problems. These structs are trivially copyable, so a CUDA
// kernel can take one by value and select its batch element.
#pragma once

#include <cstddef>
#include <cstdint>

#include "xla_ffi/common/dtype.h"
#include "xla_ffi/common/guard.h"
#include "xla_ffi/common/portable.h"
#include "xla_ffi/common/problem.h"

namespace jaxops {

// A buffer with one array for each batch element. The default is null for every element.
struct BatchedBuffer {
  std::byte* data = nullptr;
  int64_t array_bytes = 0;
  // Bit i is set unless the buffer is broadcast along Batch::dims[i].
  uint32_t batched_dims_mask = 0;
};

struct Batch {
  static constexpr int kMaxRank = 16;

  int64_t size = 1;
  int rank = 0;
  int64_t dims[kMaxRank] = {};  // Innermost first, omitting dimensions of size 1.

  template <class T = std::byte>
  JAXOPS_HOST_DEVICE T* GetData(const BatchedBuffer& buffer, int64_t batch_index) const {
    int64_t offset = 0;
    int64_t stride = buffer.array_bytes;
    for (int i = 0; buffer.batched_dims_mask >> i != 0; batch_index /= dims[i++]) {
      if ((buffer.batched_dims_mask >> i & 1) == 0) continue;
      offset += batch_index % dims[i] * stride;
      stride *= dims[i];
    }
    return reinterpret_cast<T*>(buffer.data + offset);
  }
};

// The batch, and the sizes and index dtype of the pattern, which all sparse operations have.
struct Call {
  Batch batch;
  int64_t row_count;
  int64_t column_count;
  int64_t capacity;
  DType index_dtype;
};

struct BatchedIndex {
  BatchedBuffer indptr, indices, value_indices;

  template <class Index>
  CompressedIndexBuffers<Index> GetBuffers(const Batch& batch, int64_t batch_index) const {
    return {batch.GetData<Index>(indptr, batch_index), batch.GetData<Index>(indices, batch_index),
            batch.GetData<Index>(value_indices, batch_index)};
  }
};

struct IndexedCall : Call {
  BatchedIndex csr_index;

  template <class Index>
  CompressedIndex<Index> GetCsrIndex(int64_t batch_index) const {
    const CompressedIndexBuffers<Index> arrays = csr_index.GetBuffers<Index>(batch, batch_index);
    return {row_count, column_count, capacity, arrays.indptr, arrays.indices, arrays.value_indices};
  }
};

struct ProductCall : IndexedCall {
  int64_t width;
  DType dtype, out_dtype;
  BatchedBuffer out;
};

struct SpmmCall : ProductCall {
  BatchedBuffer values, b;
  BatchedBuffer alpha = {}, beta = {};
  bool column_major = false;
  Reduction reduction = Reduction::kSum;
  BatchedBuffer arg_indices = {};
  BatchedIndex csc_index = {};

  template <class Index>
  SpmmProblem<Index> GetProblem(int64_t batch_index) const {
    const CompressedIndexBuffers<Index> csc_buffers =
        csc_index.GetBuffers<Index>(batch, batch_index);
    return {GetCsrIndex<Index>(batch_index),
            width,
            dtype,
            out_dtype,
            batch.GetData(values, batch_index),
            batch.GetData(b, batch_index),
            batch.GetData(out, batch_index),
            batch.GetData(alpha, batch_index),
            batch.GetData(beta, batch_index),
            column_major,
            reduction,
            batch.GetData<int32_t>(arg_indices, batch_index),
            {column_count, row_count, capacity, csc_buffers.indptr, csc_buffers.indices, nullptr}};
  }
};

struct SddmmCall : ProductCall {
  BatchedBuffer u, v;

  template <class Index>
  SddmmProblem<Index> GetProblem(int64_t batch_index) const {
    return {GetCsrIndex<Index>(batch_index),
            width,
            dtype,
            out_dtype,
            batch.GetData(u, batch_index),
            batch.GetData(v, batch_index),
            batch.GetData(out, batch_index)};
  }
};

struct SoftmaxCall : IndexedCall {
  DType dtype;
  BatchedBuffer values, tangents, out;

  template <class Index>
  SoftmaxProblem<Index> GetProblem(int64_t batch_index) const {
    return {GetCsrIndex<Index>(batch_index), dtype, batch.GetData(values, batch_index),
            batch.GetData(tangents, batch_index), batch.GetData(out, batch_index)};
  }
};

struct ArgCotangentCall : ProductCall {
  bool of_values;
  BatchedBuffer arg_indices, cotangent, other;

  template <class Index>
  ArgCotangentProblem<Index> GetProblem(int64_t batch_index) const {
    return {GetCsrIndex<Index>(batch_index),
            width,
            dtype,
            of_values,
            batch.GetData<int32_t>(arg_indices, batch_index),
            batch.GetData(cotangent, batch_index),
            batch.GetData(other, batch_index),
            batch.GetData(out, batch_index)};
  }
};

struct CompressCall : Call {
  BatchedBuffer row, col, mask;
  bool by_column;
  BatchedIndex out;

  template <class Index>
  JAXOPS_HOST_DEVICE Coordinates<Index> GetProblem(int64_t batch_index) const {
    return {row_count,
            column_count,
            capacity,
            batch.GetData<Index>(row, batch_index),
            batch.GetData<Index>(col, batch_index),
            batch.GetData<bool>(mask, batch_index)};
  }
};

struct TransposeCall : IndexedCall {
  BatchedIndex out;

  template <class Index>
  CompressedIndex<Index> GetProblem(int64_t batch_index) const {
    return GetCsrIndex<Index>(batch_index);
  }
};

inline constexpr int kMaxSegmentLength = 1 << 22;

// Divides the rows of `indptr` into segments for the CUDA kernels. `column_count` is unused.
struct ScheduleCall : Call {
  BatchedBuffer indptr, out;
  int segment_length;  // A power of two.
  Guards guards;       // None, or one for each batch element.
};

struct SwapAxesCall {
  Batch batch;
  int64_t row_count, column_count;
  DType dtype;
  BatchedBuffer x, out;

  SwapAxesProblem GetProblem(int64_t batch_index) const {
    return {row_count, column_count, dtype, batch.GetData(x, batch_index),
            batch.GetData(out, batch_index)};
  }
};

}  // namespace jaxops
