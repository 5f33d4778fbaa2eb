// Decodes the buffers of the message-passing handlers, as decode.h does for the others. A node or
// edge array has the core shape (length, *features). A buffer of dtype bool stands for None.
#pragma once

#include <cstdint>

#include "xla_ffi/common/decoder.h"
#include "xla_ffi/common/messages.h"

namespace jaxops {

// `attributes` has column_count and selects_by_column.
MessageCall DecodeGspmm(const IndexOperands& index, Buffer x, Buffer edge, Buffer selection,
                        const xla::ffi::Dictionary& attributes, Buffer out);

// `attributes` has column_count, is_max and is_add.
MessageCall DecodeGspmmMinMax(const IndexOperands& index, Buffer x, Buffer edge,
                              const xla::ffi::Dictionary& attributes, Buffer out,
                              Buffer arg_indices);

// `index` is that of the transposed matrix.
MessageCall DecodeGspmmPullback(const IndexOperands& index, Buffer cotangent, Buffer x, Buffer edge,
                                Buffer x_cotangent, Buffer edge_cotangent);

// `attributes` has column_count, selects_by_column and is_add.
MessageCall DecodeGsddmm(const IndexOperands& index, Buffer u, Buffer v, Buffer selection,
                         const xla::ffi::Dictionary& attributes, Buffer out);

// `scores` and `out` have the core shape (capacity, width).
MessageCall DecodeEdgeSoftmax(const IndexOperands& index, Buffer scores, int64_t column_count,
                              Buffer out);

}  // namespace jaxops
