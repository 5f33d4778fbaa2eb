#include "xla_ffi/common/decode_attention.h"

#include <algorithm>

namespace jaxops {

AttentionCall DecodeAttention(AttentionPass pass, bool is_additive,
                              std::span<const Buffer> operands, std::span<const Buffer> results) {
  const bool is_forward = pass == AttentionPass::kForward;
  const bool is_by_column = pass == AttentionPass::kColumnGradients;
  RequireCount("operands", operands.size(), is_forward ? 10 : 13);
  RequireCount("results", results.size(), is_forward ? 2 : is_by_column ? 3 : 5);
  const Buffer &u = operands[3], &v = operands[4], &weights = operands[5], &values = operands[7];
  RequireDType("u", u, {xla::ffi::F32, xla::ffi::F64});

  const Decoder decoder("the first result", results[0], 2);
  AttentionCall call{
      decoder.MakeIndexedCall({operands[0], operands[1], operands[2]},
                              is_by_column ? GetDimension("u", u, -2) : GetDimension("v", v, -2)),
      {},
      {}};
  const int64_t row_count = is_by_column ? call.column_count : call.row_count;
  const int64_t column_count = is_by_column ? call.row_count : call.column_count;
  const int64_t head_count = GetDimension("weights", weights, -2);
  const int64_t width = GetDimension("u", u, -1) / std::max<int64_t>(head_count, 1);
  const int64_t value_width = GetDimension("values", values, -1) / std::max<int64_t>(head_count, 1);
  const AttentionScore score = is_additive ? AttentionScore::kAdditive : AttentionScore::kDot;
  call.config = {pass, score, GetDType(u), head_count, width, value_width, {}, {}};

  const auto decode = [&](const char* name, const Buffer& buffer, int64_t length, int64_t size) {
    return decoder.MakeBuffer(name, buffer, u.element_type(), {length, size});
  };
  const auto decode_optional = [&](const char* name, const Buffer& buffer, int64_t length,
                                   int64_t size) {
    return buffer.element_count() > 0 ? decode(name, buffer, length, size) : BatchedBuffer();
  };
  const auto decode_edges = [&](const char* name, const Buffer& buffer, EdgeStrides& strides) {
    if (buffer.element_count() == 0) return BatchedBuffer();
    const bool has_slots = GetDimension(name, buffer, -2) != 1;
    const int64_t size = GetDimension(name, buffer, -1) != 1 ? head_count : 1;
    strides = {has_slots ? size : 0, size != 1};
    return decode(name, buffer, has_slots ? call.capacity : 1, size);
  };
  for (const Buffer& result : results) {
    RequireBatchShape("each result", result, 2, GetBatchShape("the first result", results[0], 2));
  }

  AttentionArrays<BatchedBuffer>& arrays = call.arrays;
  const int64_t score_size = head_count * width, value_size = head_count * value_width;
  arrays.u = decode("u", u, row_count, score_size);
  arrays.v = decode("v", v, column_count, score_size);
  arrays.weights = decode("weights", weights, head_count, is_additive ? width : 1);
  arrays.negative_slope = decode("negative_slope", operands[6], 1, 1);
  arrays.values = decode("values", values, column_count, value_size);
  arrays.bias = decode_edges("bias", operands[8], call.config.bias_strides);
  arrays.dropout_scale = decode_edges("dropout_scale", operands[9], call.config.dropout_strides);
  if (is_forward) {
    arrays.out = decode("out", results[0], row_count, value_size);
    arrays.statistics = decode_optional("statistics", results[1], row_count, 2 * head_count);
    return call;
  }

  arrays.statistics = decode("statistics", operands[10], row_count, 2 * head_count);
  arrays.cotangent = decode("cotangent", operands[11], row_count, value_size);
  arrays.deltas = decode("deltas", is_by_column ? operands[12] : results[2], row_count, head_count);
  arrays.node_cotangent = decode("node_cotangent", results[0], call.row_count, score_size);
  arrays.weight_terms = decode_optional("weight_terms", results[1], head_count, width);
  if (is_by_column) {
    arrays.values_cotangent = decode("values_cotangent", results[2], column_count, value_size);
    return call;
  }
  arrays.out = decode("out", operands[12], row_count, value_size);
  arrays.bias_cotangent = decode_optional("bias_cotangent", results[3], call.capacity, head_count);
  arrays.dropout_cotangent =
      decode_optional("dropout_cotangent", results[4], call.capacity, head_count);
  return call;
}

}  // namespace jaxops
