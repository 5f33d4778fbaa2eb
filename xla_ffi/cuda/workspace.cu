#include "xla_ffi/cuda/workspace.cuh"

#include <algorithm>
#include <random>

#include "xla_ffi/cuda/dense.cuh"

namespace jaxops::cuda {
namespace {

uint64_t GetFailureToken() {
  static const uint64_t token = [] {
    std::random_device device;
    return std::uniform_int_distribution<uint64_t>(1)(device);
  }();
  return token;
}

// T is any type of the element's size.
template <class T>
__global__ void PadRowsKernel(const T* source, uint4* target, int64_t row_count, uint32_t width) {
  constexpr int V = kVectorBytes / sizeof(T);
  const int64_t vector_count = CeilDiv(width, V);
  ForEachInGrid(row_count * vector_count, [&](int64_t flat) {
    const BatchIndex position(flat, vector_count);
    reinterpret_cast<AlignedVector<T, V>*>(target)[flat] =
        RowLayout<V>{width}.Load(source + position.batch_index * width, 0, position.index);
  });
}

}  // namespace

Workspace::Workspace(const Plan& plan, Arena& arena) {
  const ProblemSize& size = plan.size;
  const auto allocate_batched = [&](int64_t bytes) -> BatchedPointer<std::byte> {
    const int64_t stride = CeilDiv(bytes, kVectorBytes) * kVectorBytes;
    return {arena.Allocate<std::byte>(std::min(size.batch_size, kMaxGridSize) * stride), stride};
  };
  const ScheduleBounds bounds(size.row_count, size.capacity, plan.segment_length);
  const bool has_carries = HasDots(plan.operation) && plan.GetTileCount() > 1;
  const int64_t total_count = plan.operation == Operation::kSoftmax ? size.row_count
                              : plan.operation == Operation::kAttention
                                  ? std::min(size.row_count, kMaxWeightPartialCount)
                                  : 0;
  const int64_t padded_row_count = plan.PadsOperand() ? size.operand_row_count : 0;

  flag = {arena.Allocate<FailureState>(1), GetFailureToken()};
  partials = allocate_batched(bounds.GetPartialCount() * plan.GetPartialBytes());
  dot_carries = allocate_batched(
      has_carries ? size.capacity * GetByteWidth(GetAccumulationDType(size.dtype)) : 0);
  row_totals = allocate_batched(total_count * plan.GetPartialBytes());
  padded_operand =
      arena.Allocate<std::byte>(padded_row_count * plan.GetVectorCount() * kVectorBytes);
}

BatchedBuffer Workspace::PrepareOperand(const BatchedBuffer& operand,
                                        const ScheduledContext& context) const {
  const Plan& plan = context.plan;
  if (!plan.PadsOperand()) return operand;
  const ProblemSize& size = plan.size;
  const auto pad = [&]<class T>(T) {
    LaunchKernel(context.stream, MakeStridedGrid(size.operand_row_count * plan.GetVectorCount()),
                 PadRowsKernel<T>, reinterpret_cast<const T*>(operand.data),
                 reinterpret_cast<uint4*>(padded_operand), size.operand_row_count,
                 uint32_t(size.width));
  };
  const int64_t element_bytes = GetByteWidth(size.dtype);
  element_bytes == 2 ? pad(uint16_t{}) : element_bytes == 4 ? pad(uint32_t{}) : pad(uint64_t{});
  const int64_t padded_width = plan.GetVectorCount() * plan.vector_length;
  return {padded_operand, operand.array_bytes / size.width * padded_width,
          operand.batched_dims_mask};
}

int64_t GetScratchBytes(const Plan& plan) {
  Arena counter;
  Workspace(plan, counter);
  return counter.used_bytes();
}

}  // namespace jaxops::cuda
