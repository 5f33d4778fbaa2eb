// The three passes of fused attention, without XLA's types. jaxops/_src/ops/attention.py and
// attention_gradients.py define their results.
#pragma once

#include <cstddef>
#include <cstdint>

#include "xla_ffi/common/call.h"

namespace jaxops {

// kColumnGradients traverses the compressed index of the transpose. A node is a row of the index
// that a pass traverses.
enum class AttentionPass { kForward, kRowGradients, kColumnGradients };

enum class AttentionScore {
  kDot,       // weights[head] * (u . v)
  kAdditive,  // weights[head] . leaky_relu(u + v)
};

// In elements. A stride is 0 along an axis that is broadcast.
struct EdgeStrides {
  int64_t slot, head;
};

struct AttentionConfig {
  AttentionPass pass;
  AttentionScore score;
  DType dtype;  // kF32 or kF64
  int64_t head_count, width, value_width;
  EdgeStrides bias_strides, dropout_strides;
};

// An array is null if the pass does not use it, or if it is optional and absent.
template <class Array>
struct AttentionArrays {
  Array u, v;                 // [rows or columns, head_count, width]
  Array weights;              // [head_count] for kDot, and otherwise [head_count, width]
  Array negative_slope;       // A scalar.
  Array values;               // [columns, head_count, value_width]
  Array bias, dropout_scale;  // Optional, with EdgeStrides.

  // kForward writes these. A row's log-sum-exp is stored as its maximum score and the reciprocal of
  // its sum, since adding the logarithm to a large maximum would round it away.
  Array out;         // [rows, head_count, value_width]
  Array statistics;  // [rows, 2, head_count]. Optional for kForward.

  Array cotangent;  // Of `out`.
  Array deltas;     // [rows, head_count]: cotangent . out, which kRowGradients writes.

  Array node_cotangent;    // Of u for kRowGradients, and of v for kColumnGradients.
  Array weight_terms;      // [head_count, width]: this pass's part of the cotangent of `weights`.
  Array values_cotangent;  // Written by kColumnGradients.
  Array bias_cotangent, dropout_cotangent;  // [capacity, head_count]. Optional, for kRowGradients.

  template <class F>
  auto Map(const F& f) const -> AttentionArrays<decltype(f(u))> {
    return {f(u),
            f(v),
            f(weights),
            f(negative_slope),
            f(values),
            f(bias),
            f(dropout_scale),
            f(out),
            f(statistics),
            f(cotangent),
            f(deltas),
            f(node_cotangent),
            f(weight_terms),
            f(values_cotangent),
            f(bias_cotangent),
            f(dropout_cotangent)};
  }
};

template <class Index>
struct AttentionProblem {
  CompressedIndex<Index> csr_index;
  AttentionConfig config;
  AttentionArrays<std::byte*> arrays;
};

struct AttentionCall : IndexedCall {
  AttentionConfig config;
  AttentionArrays<BatchedBuffer> arrays;

  template <class Index>
  AttentionProblem<Index> GetProblem(int64_t batch_index) const {
    return {GetCsrIndex<Index>(batch_index), config, arrays.Map([&](const BatchedBuffer& buffer) {
              return batch.GetData(buffer, batch_index);
            })};
  }
};

}  // namespace jaxops
