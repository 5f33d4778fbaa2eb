// Decodes XLA's buffers into calls. Every operand may have leading batch dimensions, which
// broadcast to the result's as in NumPy. A mismatch throws std::invalid_argument: Python has
// validated the shapes already, but a handler can also be called directly.
#pragma once

#include <cstdint>
#include <optional>

#include "xla_ffi/common/decoder.h"

namespace jaxops {

// An empty buffer holds no guard.
Guards DecodeGuards(Buffer guard);

SpmmCall DecodeSpmm(const IndexOperands& index, Buffer values, Buffer b, Buffer out);

// Adds `csc_index`, unless its indptr is empty.
SpmmCall DecodeSpmm(const IndexOperands& index, const IndexOperands& csc_index, Buffer values,
                    Buffer b, Buffer out);

// `out` must alias `c`, unless `c` is empty.
SpmmCall DecodeAddmm(const IndexOperands& index, Buffer values, Buffer b, Buffer c, Buffer alpha,
                     Buffer beta, Buffer out);

// `arg_indices` is empty if they are not requested.
SpmmCall DecodeSpmmMinMax(const IndexOperands& index, Buffer values, Buffer b, bool is_max,
                          Buffer out, Buffer arg_indices);

SddmmCall DecodeSddmm(const IndexOperands& index, Buffer u, Buffer v, Buffer out);

SoftmaxCall DecodeSoftmax(const IndexOperands& index, Buffer values, std::optional<Buffer> tangents,
                          int64_t column_count, Buffer out);

ArgCotangentCall DecodeArgCotangent(const IndexOperands& index, Buffer arg_indices,
                                    Buffer cotangent, Buffer other, bool of_values, Buffer out);

CompressCall DecodeCompress(Buffer row, Buffer col, Buffer mask, Dims shape, bool by_column,
                            const IndexOperands& out);

TransposeCall DecodeTranspose(Buffer indptr, Buffer indices, int64_t column_count,
                              const IndexOperands& out);

// Throws unless the two results of a pullback have the same batch.
void RequireSameBatch(const Call& first, const Call& second);

// `arg_indices` has the core shape of `cotangent`, and broadcasts to the batch of `out`.
BatchedBuffer DecodeArgIndices(Buffer arg_indices, Buffer cotangent, Buffer out,
                               size_t out_core_rank);

// The caller adds the result.
ScheduleCall DecodeSchedule(Buffer indptr, Buffer guard, int64_t capacity, int64_t segment_length);

// `schedule` has `word_count` words for each array in `indptr`, which was decoded as
// `decoded_indptr`.
BatchedBuffer DecodeScheduleBuffer(Buffer schedule, int64_t word_count, Buffer indptr,
                                   const BatchedBuffer& decoded_indptr);

SwapAxesCall DecodeSwapAxes(Buffer x, Buffer out);

}  // namespace jaxops
