// The register state that SpmmRows keeps for one vector of one output row, for each reduction.
#pragma once

#include "xla_ffi/cpu/simd/strip.h"

namespace jaxops::cpu::JAXOPS_ISA {

template <class Reader>
class SumAccumulator {
  using E = typename Reader::Element;
  using Sums = typename Reader::Sums;

 public:
  struct Options {};

  static constexpr int GetGroupSize(int vector_count) {
    return SelectGroupSize(vector_count * E::kParts);
  }
  static constexpr int GetChainCount(int vector_count) {
    return SelectChainCount(vector_count * E::kParts);
  }

  JAXOPS_INLINE void Initialize(Options, int64_t) {
    Unroll<E::kParts>([&](auto part) JAXOPS_LAMBDA { parts_[part] = Sums{}; });
  }

  JAXOPS_INLINE void Add(Options, int part, auto value, Sums terms, int64_t) {
    parts_[part] += value * terms;
  }

  JAXOPS_INLINE void Combine(const SumAccumulator& other) {
    Unroll<E::kParts>([&](auto part) JAXOPS_LAMBDA { parts_[part] += other.parts_[part]; });
  }

  JAXOPS_INLINE Sums Finalize(Options, int64_t, int64_t, bool) const {
    if constexpr (E::kParts == 2) return parts_[0] + MultiplyByI<E, Reader::kLanes>(parts_[1]);
    return parts_[0];
  }

 private:
  // For complex values, the dense row times the real part and times the imaginary part.
  Sums parts_[E::kParts];
};

// A vectorized MinMaxState. It finds the maximum key, and ApplyKeyTransform reverses the order of
// the keys for a min.
template <class Reader, bool kFindsArgIndices>
class MinMaxAccumulator {
  using Sum = typename Reader::Element::Sum;
  using Sums = typename Reader::Sums;
  using EntryIndex = LaneIndex<Sum>;
  using EntryIndices = Vector<EntryIndex, Reader::kLanes>;
  static constexpr bool kIsFloating = std::is_floating_point_v<Sum>;

 public:
  using Options = MinMaxOptions;

  static constexpr int GetGroupSize(int) { return 1; }
  // A second accumulator chain would visit the entries out of order.
  static constexpr int GetChainCount(int) { return 1; }

  JAXOPS_INLINE void Initialize(const Options&, int64_t entry) {
    best_ = Sums{};
    if constexpr (kIsFloating) best_ -= __builtin_inff();
    arg_index_ = EntryIndices{} + static_cast<EntryIndex>(kFindsArgIndices ? entry : 0);
  }

  // Branch-free. A NaN leaves `best_` unchanged and stores a marker in `arg_index_`, which is
  // larger than every entry index and so is never overwritten by one.
  JAXOPS_INLINE void Add(const Options& options, int, Sum value, Sums terms, int64_t entry) {
    const Sums key = kIsFloating ? ApplyKeyTransform(options, value) * terms
                                 : ApplyKeyTransform(options, value * terms);
    const EntryIndices entry_index =
        EntryIndices{} + static_cast<EntryIndex>(kFindsArgIndices ? entry : 0);
    if constexpr (kFindsArgIndices) {
      arg_index_ = key > best_ ? ComputeMax(arg_index_, entry_index) : arg_index_;
    }
    best_ = key > best_ ? key : best_;
    const EntryIndices nan_marker = kFindsArgIndices
                                        ? ComputeMax(arg_index_, kNanMarker - entry_index)
                                        : kNanMarker - entry_index;
    if constexpr (kIsFloating) arg_index_ = key != key ? nan_marker : arg_index_;
  }

  JAXOPS_INLINE Sums Finalize(const Options& options, int64_t row, int64_t lane, bool is_empty) {
    if constexpr (kIsFloating) {
      best_ = arg_index_ > kMaxBlockEntries ? Sums{} + __builtin_nanf("") : best_;
      arg_index_ = arg_index_ > kMaxBlockEntries ? kNanMarker - arg_index_ : arg_index_;
    }
    if constexpr (kFindsArgIndices) {
      const EntryIndices arg_index =
          is_empty ? EntryIndices{} : arg_index_ + static_cast<EntryIndex>(options.first_entry + 1);
      StoreRaw(options.arg_indices.data + row * options.arg_indices.stride + lane * sizeof(int32_t),
               Convert<int32_t, Reader::kLanes>(arg_index));
    }
    return is_empty ? Sums{} : ApplyKeyTransform(options, best_);
  }

 private:
  // A NaN at `entry` has the marker kNanMarker - entry, so the first NaN has the largest.
  static constexpr EntryIndex kNanMarker = 3 * kMaxBlockEntries;

  static JAXOPS_INLINE EntryIndices ComputeMax(EntryIndices a, EntryIndices b) {
    return a > b ? a : b;
  }

  // Maps terms to keys. It is its own inverse.
  static JAXOPS_INLINE auto ApplyKeyTransform(const Options& options, auto terms) {
    if constexpr (kIsFloating) {
      return terms * (options.is_max ? Sum{1} : Sum{-1});
    } else {
      constexpr Sum kSign = Sum{1} << (8 * sizeof(Sum) - 1);
      return terms ^ (options.is_max ? kSign : ~kSign);
    }
  }

  Sums best_;
  EntryIndices arg_index_;
};

}  // namespace jaxops::cpu::JAXOPS_ISA
