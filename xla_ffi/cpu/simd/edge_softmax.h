// The softmax over each group's entries, with the lanes along the features.
#pragma once

#include "xla_ffi/cpu/message_kernels.h"
#include "xla_ffi/cpu/simd/exp.h"

namespace jaxops::cpu::JAXOPS_ISA {

template <class T, int N>
void ComputeEdgeSoftmax(const MessageBlock& block, int64_t first_group, int64_t end_group) {
  using V = Vector<T, N>;
  const V lowest = V{} - T(__builtin_inf());
  const int64_t* const slots = block.slots;
  const int64_t stride = block.out.stride;
  for (int64_t group = first_group; group < end_group; ++group) {
    const int64_t begin = block.group_starts[group], end = block.group_starts[group + 1];
    for (int64_t output = 0; output < block.output_count; ++output) {
      const std::byte* const scores = block.left.data + block.outputs[output].left * sizeof(T);
      std::byte* const out = block.out.data + block.outputs[output].out * sizeof(T);
      // This skips NaN, which then makes the sum NaN.
      V maximum = lowest;
      for (int64_t entry = begin; entry < end; ++entry) {
        const V score = LoadRaw<V>(scores + slots[entry] * stride);
        maximum = score > maximum ? score : maximum;
      }
      const V shift = maximum == lowest ? V{} : maximum;
      V sum = {};
      for (int64_t entry = begin; entry < end; ++entry) {
        const int64_t offset = slots[entry] * stride;
        const V exponential = ComputeNonPositiveExp<T, N>(LoadRaw<V>(scores + offset) - shift);
        StoreRaw(out + offset, exponential);
        sum += exponential;
      }
      const V scale = T{1} / (sum == T{0} ? V{} + T{1} : sum);
      for (int64_t entry = begin; entry < end; ++entry) {
        std::byte* const weight = out + slots[entry] * stride;
        StoreRaw(weight, LoadRaw<V>(weight) * scale);
      }
    }
  }
}

template <class T>
MessageKernel SelectSoftmaxKernel(int64_t width) {
  return DispatchLaneCount<1, kVectorBytes / sizeof(T)>(
      width, []<int N>(Int<N>) { return MessageKernel{N, ComputeEdgeSoftmax<T, N>}; });
}

}  // namespace jaxops::cpu::JAXOPS_ISA
