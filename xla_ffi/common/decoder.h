// The building blocks of decode.h, with which an operator validates its buffers. Every mismatch
// throws std::invalid_argument with the buffer's name, the expected value and the actual one.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>

#include "xla/ffi/api/ffi.h"
#include "xla_ffi/common/call.h"

namespace jaxops {

using Buffer = xla::ffi::AnyBuffer;
using Result = xla::ffi::Result<Buffer>;
using Dims = xla::ffi::Span<const int64_t>;
using Shape = std::span<const int64_t>;

struct IndexOperands {
  Buffer indptr;
  Buffer indices;
  std::optional<Buffer> value_indices;  // Absent or empty if the values are in the index's order.
};

// Formats a shape as a Python tuple.
std::string FormatShape(Shape shape);

// Throws "expected <expected>, got <actual>".
[[noreturn]] void ThrowMismatch(const std::string& expected, const std::string& actual);

DType GetDType(const Buffer& buffer, const char* name = "a buffer");
Shape GetShape(const Buffer& buffer);

// The dimensions of `buffer` before its last `core_rank`.
Shape GetBatchShape(const char* name, const Buffer& buffer, size_t core_rank);

// buffer.shape[axis], for a negative `axis`.
int64_t GetDimension(const char* name, const Buffer& buffer, int axis);

void RequireCount(const char* name, size_t actual, size_t expected);
void RequireDType(const char* name, const Buffer& buffer,
                  std::initializer_list<xla::ffi::DataType> dtypes);
void RequireShape(const char* name, const Buffer& buffer, Shape expected);
void RequireBatchShape(const char* name, const Buffer& buffer, size_t core_rank, Shape expected);

// Kernels write `out` while they still read their operands.
void RequireNoOverlap(const Buffer& out, const char* name, const Buffer& operand);

// Broadcasts buffers to the batch shape of a call's result.
class Decoder {
 public:
  Decoder(const char* name, const Buffer& result, size_t core_rank)
      : batch_shape_(GetBatchShape(name, result, core_rank)) {}

  Batch MakeBatch() const;

  BatchedBuffer MakeBuffer(const char* name, const Buffer& buffer, xla::ffi::DataType dtype,
                           std::initializer_list<int64_t> core_shape) const;

  // The index dtype is that of the buffer `indices`, which is called `name`.
  Call MakeCall(int64_t row_count, int64_t column_count, int64_t capacity, const char* name,
                const Buffer& indices) const;

  // For an index with `group_count` rows or columns.
  BatchedIndex MakeIndex(const IndexOperands& index, const Call& call, int64_t group_count) const;

  // MakeIndex for results, which have value indices and cannot be broadcast.
  BatchedIndex MakeResultIndex(const IndexOperands& index, const Call& call,
                               int64_t group_count) const;

  IndexedCall MakeIndexedCall(const IndexOperands& index, int64_t column_count) const;

  // `dense` is the operand whose rows the indices select. The caller sets the field `out`.
  ProductCall MakeProductCall(const IndexOperands& index, const char* dense_name,
                              const Buffer& dense, const Buffer& out) const;

 private:
  Shape batch_shape_;
};

}  // namespace jaxops
