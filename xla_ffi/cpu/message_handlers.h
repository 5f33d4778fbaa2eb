// The handlers of message passing.
#pragma once

#include "xla_ffi/cpu/context.h"

namespace jaxops::cpu {

void RunGspmm(const Context& context, Buffer indptr, Buffer indices, Buffer value_indices, Buffer x,
              Buffer edge, Buffer selection, Result out);

void RunGspmmMinMax(const Context& context, Buffer indptr, Buffer indices, Buffer value_indices,
                    Buffer x, Buffer edge, Result out, Result arg_indices);

void RunGspmmPullback(const Context& context, Buffer indptr, Buffer indices, Buffer value_indices,
                      Buffer cotangent, Buffer x, Buffer edge, Result x_cotangent,
                      Result edge_cotangent);

void RunGsddmm(const Context& context, Buffer indptr, Buffer indices, Buffer value_indices,
               Buffer u, Buffer v, Buffer selection, Result out);

void RunEdgeSoftmax(const Context& context, Buffer indptr, Buffer indices, Buffer value_indices,
                    Buffer scores, Result out);

}  // namespace jaxops::cpu
