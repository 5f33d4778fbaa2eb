// Validates the buffers of the three attention handlers, which are the same on every backend.
#pragma once

#include <span>

#include "xla_ffi/common/attention.h"
#include "xla_ffi/common/decoder.h"

namespace jaxops {

// Every pass takes indptr, indices, value_indices, u, v, weights, negative_slope, values, bias and
// dropout_scale. The remaining buffers are:
//
//   pass              operands                        results
//   kForward                                          out, statistics
//   kRowGradients     statistics, cotangent, out      node_cotangent, weight_terms, deltas,
//                                                     bias_cotangent, dropout_cotangent
//   kColumnGradients  statistics, cotangent, deltas   node_cotangent, weight_terms,
//                                                     values_cotangent
//
// The heads of a row are one axis, as in [rows, head_count * width]. An empty buffer is absent.
AttentionCall DecodeAttention(AttentionPass pass, bool is_additive,
                              std::span<const Buffer> operands, std::span<const Buffer> results);

}  // namespace jaxops
