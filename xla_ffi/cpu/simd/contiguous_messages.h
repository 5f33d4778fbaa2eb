// Float32 kernels for a sum of messages whose operands and result all have one feature shape. With
// constant offsets they take far fewer instructions for each entry than those of messages.h.
#pragma once

#include "xla_ffi/cpu/message_kernels.h"
#include "xla_ffi/cpu/simd/element.h"
#include "xla_ffi/cpu/simd/strip.h"

namespace jaxops::cpu::JAXOPS_ISA {

// kCount consecutive vectors of a row, from the byte `offset` on.
template <int kCount>
struct FloatStrip {
  static constexpr int64_t kBytes = kCount * kVectorBytes;
  using V = Floats<kVectorBytes / sizeof(float)>;

  V vectors[kCount];

  static JAXOPS_INLINE std::byte* GetAddress(const IndexedRows& rows, int64_t position,
                                             int64_t offset) {
    return rows.data + rows.indices[position] * rows.stride + offset;
  }

  static JAXOPS_INLINE FloatStrip Load(const IndexedRows& rows, int64_t position, int64_t offset) {
    const std::byte* const from = GetAddress(rows, position, offset);
    FloatStrip strip;
    Unroll<kCount>([&](auto i)
                       JAXOPS_LAMBDA { strip.vectors[i] = LoadRaw<V>(from + i * kVectorBytes); });
    return strip;
  }

  template <bool kForWriting = false>
  static JAXOPS_INLINE void PrefetchAhead(const IndexedRows& rows, int64_t entry, int64_t offset) {
    if (rows.prefetch_bytes == 0) return;
    const std::byte* const row = GetAddress(rows, entry + kMessagePrefetchDistance, offset);
    Unroll<(kBytes + 63) / 64>([&](auto i) JAXOPS_LAMBDA { Prefetch<kForWriting>(row, 64 * i); });
  }

  JAXOPS_INLINE void Store(const IndexedRows& rows, int64_t position, int64_t offset) const {
    std::byte* const to = GetAddress(rows, position, offset);
    Unroll<kCount>([&](auto i) JAXOPS_LAMBDA { StoreRaw(to + i * kVectorBytes, vectors[i]); });
  }

  // Bypasses the caches where the instruction set can. The row must be aligned to a vector.
  JAXOPS_INLINE void Stream(const IndexedRows& rows, int64_t position, int64_t offset) const {
    std::byte* const to = GetAddress(rows, position, offset);
    Unroll<kCount>([&](auto i) JAXOPS_LAMBDA {
#if defined(__AVX512F__)
      _mm512_stream_ps(reinterpret_cast<float*>(to + i * kVectorBytes), vectors[i]);
#elif defined(__AVX2__)
      _mm256_stream_ps(reinterpret_cast<float*>(to + i * kVectorBytes), vectors[i]);
#else
      StoreRaw(to + i * kVectorBytes, vectors[i]);
#endif
    });
  }

  JAXOPS_INLINE FloatStrip operator+(FloatStrip other) const {
    Unroll<kCount>([&](auto i) JAXOPS_LAMBDA { other.vectors[i] += vectors[i]; });
    return other;
  }

  JAXOPS_INLINE FloatStrip operator*(FloatStrip other) const {
    Unroll<kCount>([&](auto i) JAXOPS_LAMBDA { other.vectors[i] *= vectors[i]; });
    return other;
  }

  // Calls f(offset) for strips that cover a row. The last one may overlap the previous one.
  template <class F>
  static JAXOPS_INLINE void ForEachOffset(int64_t row_bytes, const F& f) {
    const int64_t last = row_bytes - kBytes;
#pragma GCC unroll 1
    for (int64_t offset = 0; offset < row_bytes; offset += kBytes) f(offset < last ? offset : last);
  }

  static JAXOPS_INLINE FloatStrip ComputeMessage(const MessageBlock& block, int64_t entry,
                                                 int64_t offset) {
    PrefetchAhead(block.left, entry, offset);
    const FloatStrip left = Load(block.left, entry, offset);
    if (!block.right.indices) return left;
    PrefetchAhead(block.right, entry, offset);
    const FloatStrip right = Load(block.right, entry, offset);
    return block.is_add ? left + right : left * right;
  }
};

// Each kernel copies its blocks, since a store through std::byte* could alias the originals.
template <class S>
void StoreContiguousMessages(const MessageBlock& shared_block, int64_t first, int64_t end) {
  const MessageBlock block = shared_block;
  for (int64_t entry = first; entry < end; ++entry) {
    S::ForEachOffset(block.out.stride, [&](int64_t offset) JAXOPS_LAMBDA {
      S::template PrefetchAhead<true>(block.out, entry, offset);
      S::ComputeMessage(block, entry, offset).Store(block.out, entry, offset);
    });
  }
}

template <class S>
void SumContiguousMessages(const MessageBlock& shared_block, int64_t first, int64_t end) {
  const MessageBlock block = shared_block;
  for (int64_t group = first; group < end; ++group) {
    const int64_t first_entry = block.group_starts[group],
                  end_entry = block.group_starts[group + 1];
    S::ForEachOffset(block.out.stride, [&](int64_t offset) JAXOPS_LAMBDA {
      S total = {};
      for (int64_t entry = first_entry; entry < end_entry; ++entry) {
        total = total + S::ComputeMessage(block, entry, offset);
      }
      total.Store(block.out, group, offset);
    });
  }
}

template <class S>
void ComputeContiguousPullback(const MessageBlock& by_row, const MessageBlock& by_slot,
                               int64_t group_count, bool is_streamed) {
  const IndexedRows left = by_row.left, edge = by_row.right, row_out = by_row.out;
  const IndexedRows nodes = by_slot.right, slot_out = by_slot.out;
  const int64_t* const starts = by_row.group_starts;
  for (int64_t group = 0; group < group_count; ++group) {
    const int64_t first_entry = starts[group], end_entry = starts[group + 1];
    S::ForEachOffset(row_out.stride, [&](int64_t offset) JAXOPS_LAMBDA {
      const S node = first_entry < end_entry ? S::Load(nodes, first_entry, offset) : S{};
      S total = {};
      for (int64_t entry = first_entry; entry < end_entry; ++entry) {
        S::PrefetchAhead(left, entry, offset);
        S::PrefetchAhead(edge, entry, offset);
        const S cotangent = S::Load(left, entry, offset);
        total = total + cotangent * S::Load(edge, entry, offset);
        if (is_streamed) {
          (cotangent * node).Stream(slot_out, entry, offset);
        } else {
          S::template PrefetchAhead<true>(slot_out, entry, offset);
          (cotangent * node).Store(slot_out, entry, offset);
        }
      }
      total.Store(row_out, group, offset);
    });
  }
#if defined(__AVX2__)
  // Orders the streaming stores before those that report the task's completion.
  if (is_streamed) _mm_sfence();
#endif
}

// Returns a null kernel if `product` is not of this kind.
inline MessageKernel SelectContiguousKernel(const MessageProduct& product) {
  constexpr int64_t kLanes = kVectorBytes / sizeof(float);
  const int64_t width = product.sizes[0] * product.sizes[1] * product.sizes[2];
  const bool is_contiguous =
      product.left.width == width && product.out.width == width &&
      (product.right.domain == Domain::kAbsent || product.right.width == width);
  if (product.dtype != DType::kF32 || product.reduction != Reduction::kSum ||
      product.selection.domain != Domain::kAbsent || !is_contiguous || width < kLanes) {
    return {};
  }
  return DispatchLaneCount<1, 4>(width / kLanes, [&]<int kCount>(Int<kCount>) {
    using S = FloatStrip<kCount>;
    const bool is_by_row = product.out.domain == Domain::kRow;
    return MessageKernel{kLanes, is_by_row ? SumContiguousMessages<S> : StoreContiguousMessages<S>,
                         ComputeContiguousPullback<S>};
  });
}

}  // namespace jaxops::cpu::JAXOPS_ISA
