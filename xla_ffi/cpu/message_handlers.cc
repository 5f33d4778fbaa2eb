#include "xla_ffi/cpu/message_handlers.h"

#include <algorithm>

#include "xla_ffi/common/decode_messages.h"
#include "xla_ffi/cpu/operations.h"

namespace jaxops::cpu {
namespace {

void RunMessageCall(const Context& context, const MessageCall& call) {
  const int64_t width = std::max(call.products.by_row.left.width, call.products.by_slot.left.width);
  RunBatch(context, call, width, [](const auto& problem, int64_t, const Executor& executor) {
    return PassMessages(problem, executor);
  });
}

}  // namespace

void RunGspmm(const Context& context, Buffer indptr, Buffer indices, Buffer value_indices, Buffer x,
              Buffer edge, Buffer selection, Result out) {
  RunMessageCall(context, DecodeGspmm({indptr, indices, value_indices}, x, edge, selection,
                                      context.attributes, *out));
}

void RunGspmmMinMax(const Context& context, Buffer indptr, Buffer indices, Buffer value_indices,
                    Buffer x, Buffer edge, Result out, Result arg_indices) {
  RunMessageCall(context, DecodeGspmmMinMax({indptr, indices, value_indices}, x, edge,
                                            context.attributes, *out, *arg_indices));
}

void RunGspmmPullback(const Context& context, Buffer indptr, Buffer indices, Buffer value_indices,
                      Buffer cotangent, Buffer x, Buffer edge, Result x_cotangent,
                      Result edge_cotangent) {
  RunMessageCall(context, DecodeGspmmPullback({indptr, indices, value_indices}, cotangent, x, edge,
                                              *x_cotangent, *edge_cotangent));
}

void RunGsddmm(const Context& context, Buffer indptr, Buffer indices, Buffer value_indices,
               Buffer u, Buffer v, Buffer selection, Result out) {
  RunMessageCall(context, DecodeGsddmm({indptr, indices, value_indices}, u, v, selection,
                                       context.attributes, *out));
}

void RunEdgeSoftmax(const Context& context, Buffer indptr, Buffer indices, Buffer value_indices,
                    Buffer scores, Result out) {
  RunMessageCall(context, DecodeEdgeSoftmax({indptr, indices, value_indices}, scores,
                                            context.GetAttribute<int64_t>("column_count"), *out));
}

}  // namespace jaxops::cpu
