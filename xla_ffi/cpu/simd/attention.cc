// The three passes of fused attention. Compiled once for each instruction set.
//
// A strip is processed in blocks whose gathered rows stay in cache, and a block in groups of heads.
// Each step is one loop over the block, so that short rows share a vector exp.
#include "xla_ffi/cpu/attention.h"

#include <limits>

#include "xla_ffi/cpu/simd/exp.h"
#include "xla_ffi/cpu/simd/head_products.h"

namespace jaxops::cpu::JAXOPS_ISA {
namespace {

// The most entries, and the most nodes, in a block.
constexpr int kBlockLength = 32;

// An AttentionStrip within the limits of a block.
struct AttentionBlock : AttentionStrip {
  int64_t entry_count;
  const int32_t* nodes;  // The node of each entry.
};

// Processes G heads of one block.
template <class T, int G>
class HeadGroup {
 public:
  HeadGroup(const AttentionConfig& config, const AttentionArrays<std::byte*>& arrays,
            const AttentionBlock& block, const AttentionState& state, int64_t first_head)
      : config_(config), arrays_(arrays), block_(block), state_(state), first_head_(first_head) {}

  void RunPass() {
    ComputeScores();
    config_.pass == AttentionPass::kForward ? RunForward() : RunBackward();
  }

 private:
  using Heads = Vector<T, G>;
  static constexpr int kLanes = kLaneCount<T>;

  // For an array with `width` elements for each head, and `part_count` such parts in a row.
  HeadRows<T> GetRows(const std::byte* array, int64_t width, int part_count = 1) const {
    return {reinterpret_cast<T*>(const_cast<std::byte*>(array)) + first_head_ * width,
            part_count * config_.head_count * width};
  }

  // The rows of the block's nodes, from its first.
  HeadRows<T> GetNodeRows(const std::byte* array, int64_t width) const {
    const HeadRows<T> rows = GetRows(array, width);
    return {rows.GetRow(block_.first_node), rows.stride};
  }

  GatheredRows<T> GatherNodes(const std::byte* array, int64_t width) const {
    return {GetRows(array, width), block_.nodes, 0};
  }

  GatheredRows<T> GatherNeighbors(const std::byte* array, int64_t width,
                                  int64_t prefetch_distance = kAttentionPrefetchDistance) const {
    return {GetRows(array, width), block_.neighbors, prefetch_distance};
  }

  bool IsByColumn() const { return config_.pass == AttentionPass::kColumnGradients; }
  bool IsAdditive() const { return config_.score == AttentionScore::kAdditive; }
  const std::byte* GetNodeOperand() const { return IsByColumn() ? arrays_.v : arrays_.u; }
  const std::byte* GetNeighborOperand() const { return IsByColumn() ? arrays_.u : arrays_.v; }
  T GetNegativeSlope() const { return LoadRaw<T>(arrays_.negative_slope); }

  // Calls f(entry, heads) with each entry's elements of an array with EdgeStrides.
  template <class F>
  JAXOPS_INLINE void ForEachEdgeElement(const std::byte* array, EdgeStrides strides,
                                        const F& f) const {
    if (!array) return;
    const T* const elements = reinterpret_cast<const T*>(array) + first_head_ * strides.head;
    for (int64_t entry = 0; entry < block_.entry_count; ++entry) {
      PrefetchLine(elements + block_.slots[entry + kAttentionPrefetchDistance] * strides.slot);
      const T* const row = elements + block_.slots[entry] * strides.slot;
      f(entry, strides.head ? LoadElements<G>(row) : *row - Heads{});
    }
  }

  void StoreEdgeElements(const Heads* elements, std::byte* array) const {
    const HeadRows<T> rows = GetRows(array, 1);
    for (int64_t entry = 0; entry < block_.entry_count; ++entry) {
      StoreElements(rows.GetRow(block_.slots[entry]), elements[entry]);
    }
  }

  template <bool kIsAdditive>
  [[gnu::noinline]] void ComputeWidthSums(int64_t count, int64_t width, const GatheredRows<T>& own,
                                          const GatheredRows<T>& gathered, Heads* out) const {
    const AdditiveScore<T> score{GetRows(state_.expanded_weights, config_.width).data,
                                 GetNegativeSlope()};
    DispatchWidth<T>(width, [&]<int N>(Int<N>) JAXOPS_LAMBDA {
      SumAlongWidth<kIsAdditive, G, N>(count, width, own, gathered, score,
                                       reinterpret_cast<T*>(out));
    });
  }

  // Not inlined, so that no pass contracts a score with the subtraction that follows it.
  [[gnu::noinline]] void ComputeScores() {
    const int64_t count = block_.entry_count, width = config_.width;
    const GatheredRows<T> own = GatherNodes(GetNodeOperand(), width);
    const GatheredRows<T> gathered = GatherNeighbors(GetNeighborOperand(), width);
    if (IsAdditive()) {
      ComputeWidthSums<true>(count, width, own, gathered, scores_);
    } else {
      ComputeWidthSums<false>(count, width, own, gathered, scores_);
      const Heads scales = LoadElements<G>(GetRows(arrays_.weights, 1).data);
      for (int64_t entry = 0; entry < count; ++entry) scores_[entry] *= scales;
    }
    ForEachEdgeElement(arrays_.bias, config_.bias_strides,
                       [&](int64_t entry, Heads bias) JAXOPS_LAMBDA { scores_[entry] += bias; });
  }

  [[gnu::noinline]] void ExponentiateScores() {
    T* const scores = reinterpret_cast<T*>(scores_);
    const int64_t count = block_.entry_count * G;
    StoreElements(scores + count, Vector<T, kLanes>{});
    for (int64_t i = 0; i < count; i += kLanes) {
      StoreElements(scores + i, ComputeNonPositiveExp<T, kLanes>(LoadElements<kLanes>(scores + i)));
    }
  }

  void ApplyDropout(Heads* elements) const {
    ForEachEdgeElement(arrays_.dropout_scale, config_.dropout_strides,
                       [&](int64_t entry, Heads scale) JAXOPS_LAMBDA { elements[entry] *= scale; });
  }

  EntrySum<T> MakeEntrySum(const Heads* coefficients, const GatheredRows<T>& gathered,
                           std::byte* out, int64_t width, const Heads& carries,
                           const std::byte* later_rows) const {
    return {block_.node_count,
            block_.node_starts,
            width,
            reinterpret_cast<const T*>(coefficients),
            gathered,
            GetNodeRows(GetNodeOperand(), config_.width),
            GetNodeRows(out, width),
            GetNodeRows(later_rows, width),
            block_.is_first_segment ? nullptr : reinterpret_cast<const T*>(&carries),
            GetNegativeSlope()};
  }

  // After each segment, `out` is the result for the row's entries so far.
  void RunForward() {
    // With a finite maximum, the exponentials of a row of -inf are 0 and not NaN.
    constexpr T kLowest = std::numeric_limits<T>::lowest();
    const int32_t* const starts = block_.node_starts;
    const int64_t head_count = config_.head_count, node_count = block_.node_count;
    T* const running = GetRows(state_.running_statistics, 1).data;
    const Heads previous_maximum =
        block_.is_first_segment ? kLowest - Heads{} : LoadElements<G>(running);

    Heads maxima[kBlockLength];
    for (int64_t node = 0; node < node_count; ++node) {
      Heads maximum = previous_maximum;
      for (int64_t entry = starts[node]; entry < starts[node + 1]; ++entry) {
        maximum = scores_[entry] > maximum ? scores_[entry] : maximum;
      }
      maxima[node] = maximum;
    }
    for (int64_t entry = 0; entry < block_.entry_count; ++entry) {
      scores_[entry] -= maxima[block_.nodes[entry] - block_.first_node];
    }
    ExponentiateScores();

    Heads previous_sum = {}, reciprocals[kBlockLength];
    if (!block_.is_first_segment) {
      previous_sum = LoadElements<G>(running + head_count) *
                     ComputeNonPositiveExp<T, G>(previous_maximum - maxima[0]);
    }
    for (int64_t node = 0; node < node_count; ++node) {
      Heads sum = {};
      for (int64_t entry = starts[node]; entry < starts[node + 1]; ++entry) sum += scores_[entry];
      sum += previous_sum;
      reciprocals[node] = 1 / (sum == 0 ? Heads{} + 1 : sum);
      T* statistics = running;
      if (block_.is_last_segment) {
        if (!arrays_.statistics) continue;
        statistics = GetRows(arrays_.statistics, 1, 2).GetRow(block_.first_node + node);
      }
      StoreElements(statistics, maxima[node]);
      StoreElements(statistics + head_count, block_.is_last_segment ? reciprocals[node] : sum);
    }
    for (int64_t entry = 0; entry < block_.entry_count; ++entry) {
      scores_[entry] *= reciprocals[block_.nodes[entry] - block_.first_node];
    }
    ApplyDropout(scores_);

    const int64_t width = config_.value_width;
    const Heads carries = previous_sum * reciprocals[0];
    SumEntries<Factor::kRow, G>(MakeEntrySum(scores_, GatherNeighbors(arrays_.values, width),
                                             arrays_.out, width, carries,
                                             width == config_.width ? arrays_.u : arrays_.out));
  }

  void RunBackward() {
    const int64_t count = block_.entry_count, value_width = config_.value_width;
    const int32_t* const rows = IsByColumn() ? block_.neighbors : block_.nodes;
    const HeadRows<T> statistics = GetRows(arrays_.statistics, 1, 2);
    const HeadRows<T> deltas = GetRows(arrays_.deltas, 1);
    if (!IsByColumn() && block_.is_first_segment) ComputeDeltas();

    // The cotangent of each entry's softmax weight, and later that of its score.
    Heads cotangents[kBlockLength];
    ComputeWidthSums<false>(
        count, value_width,
        GatherNodes(IsByColumn() ? arrays_.values : arrays_.cotangent, value_width),
        GatherNeighbors(IsByColumn() ? arrays_.cotangent : arrays_.values, value_width),
        cotangents);

    for (int64_t entry = 0; entry < count; ++entry) {
      if (IsByColumn()) {
        PrefetchLine(statistics.GetRow(rows[entry + kAttentionPrefetchDistance]));
        PrefetchLine(deltas.GetRow(rows[entry + kAttentionPrefetchDistance]));
      }
      scores_[entry] -= LoadElements<G>(statistics.GetRow(rows[entry]));
    }
    ExponentiateScores();
    for (int64_t entry = 0; entry < count; ++entry) {
      scores_[entry] *= LoadElements<G>(statistics.GetRow(rows[entry]) + config_.head_count);
    }
    if (arrays_.dropout_cotangent) {
      Heads products[kBlockLength];
      for (int64_t entry = 0; entry < count; ++entry) {
        products[entry] = scores_[entry] * cotangents[entry];
      }
      StoreEdgeElements(products, arrays_.dropout_cotangent);
    }
    ApplyDropout(cotangents);
    for (int64_t entry = 0; entry < count; ++entry) {
      const Heads delta = LoadElements<G>(deltas.GetRow(rows[entry]));
      cotangents[entry] = scores_[entry] * (cotangents[entry] - delta);
    }
    if (arrays_.bias_cotangent) StoreEdgeElements(cotangents, arrays_.bias_cotangent);

    const Heads ones = Heads{} + 1;
    const EntrySum<T> sum =
        MakeEntrySum(cotangents, GatherNeighbors(GetNeighborOperand(), config_.width, 0),
                     arrays_.node_cotangent, config_.width, ones, GetNodeOperand());
    IsAdditive() ? SumEntries<Factor::kSlope, G>(sum) : SumEntries<Factor::kFiniteRow, G>(sum);
    if (!IsByColumn()) return;
    ApplyDropout(scores_);
    SumEntries<Factor::kRow, G>(
        MakeEntrySum(scores_, GatherNeighbors(arrays_.cotangent, value_width, 0),
                     arrays_.values_cotangent, value_width, ones, arrays_.values));
  }

  void ComputeDeltas() const {
    const int64_t width = config_.value_width;
    const int64_t count = block_.node_count;
    // The second half is only prefetched.
    int32_t nodes[2 * kBlockLength];
    for (int64_t node = 0; node < 2 * count; ++node) nodes[node] = block_.first_node + node;
    Heads deltas[kBlockLength];
    ComputeWidthSums<false>(count, width, {GetRows(arrays_.cotangent, width), nodes, 0},
                            {GetRows(arrays_.out, width), nodes, count}, deltas);
    for (int64_t node = 0; node < block_.node_count; ++node) {
      StoreElements(GetNodeRows(arrays_.deltas, 1).GetRow(node), deltas[node]);
    }
  }

  const AttentionConfig& config_;
  const AttentionArrays<std::byte*>& arrays_;
  const AttentionBlock& block_;
  const AttentionState& state_;
  const int64_t first_head_;
  // The scores, and later the softmax weights. Padded by one vector.
  alignas(kVectorBytes) Heads scores_[kBlockLength + kLanes / G];
};

// So far `node_cotangent` lacks the factor `weights`. A score is homogeneous in u and v, so the
// product of that sum with the node's operand is the node's term of the cotangent of `weights`.
template <class T>
void ApplyWeights(const AttentionConfig& config, const AttentionArrays<std::byte*>& arrays,
                  const AttentionBlock& block, const AttentionState& state) {
  const int64_t size = config.head_count * config.width;
  const std::byte* const operand =
      config.pass == AttentionPass::kRowGradients ? arrays.u : arrays.v;
  const T* const weights = reinterpret_cast<const T*>(state.expanded_weights);
  T* const terms = reinterpret_cast<T*>(state.weight_terms);
  for (int64_t node = block.first_node; node < block.first_node + block.node_count; ++node) {
    const T* const own = reinterpret_cast<const T*>(operand) + node * size;
    T* const out = reinterpret_cast<T*>(arrays.node_cotangent) + node * size;
    ForEachVector<1, kLaneCount<T>>(size, [&]<int N>(Int<N>, int64_t i) JAXOPS_LAMBDA {
      const Vector<T, N> sums = LoadElements<N>(out + i);
      StoreElements(out + i, sums * LoadElements<N>(weights + i));
      if (!terms) return;
      StoreElements(terms + i, AddTerm<Factor::kFiniteRow, N>(LoadElements<N>(terms + i), sums, own,
                                                              own + i, T{}));
    });
  }
}

template <class T>
void AttendBlock(const AttentionConfig& config, const AttentionArrays<std::byte*>& arrays,
                 const AttentionBlock& block, const AttentionState& state) {
  int64_t head = 0;
  const auto run_groups = [&]<int G>(Int<G>) JAXOPS_LAMBDA {
    if constexpr (G <= kLaneCount<T>) {
      for (; head + G <= config.head_count; head += G) {
        HeadGroup<T, G>(config, arrays, block, state, head).RunPass();
      }
    }
  };
  run_groups(Int<8>());
  run_groups(Int<4>());
  run_groups(Int<1>());
  if (config.pass != AttentionPass::kForward && block.is_last_segment) {
    ApplyWeights<T>(config, arrays, block, state);
  }
}

}  // namespace

// A block is whole nodes, or one segment of a node that is too long for a block.
void AttendStrip(const AttentionConfig& config, const AttentionArrays<std::byte*>& arrays,
                 const AttentionStrip& strip, const AttentionState& state) {
  const int32_t* const starts = strip.node_starts;
  int32_t block_starts[kBlockLength + 1] = {}, nodes[2 * kBlockLength];
  for (int64_t node = 0, entry = 0; node < strip.node_count;) {
    const bool is_first = entry == starts[node];
    const bool is_last = starts[node + 1] - entry <= kBlockLength;
    int64_t node_count = 0;
    do {
      // Each node overwrites the excess of the one before it.
      const int32_t index = strip.first_node + node + node_count;
      for (int i = 0; i < kBlockLength; ++i) nodes[block_starts[node_count] + i] = index;
      ++node_count;
      block_starts[node_count] = is_last ? starts[node + node_count] - entry : kBlockLength;
    } while (is_first && is_last && node_count < kBlockLength &&
             node + node_count < strip.node_count &&
             starts[node + node_count + 1] - entry <= kBlockLength);

    const AttentionBlock block{
        {strip.first_node + node, node_count, block_starts, strip.neighbors + entry,
         strip.slots + entry, is_first && strip.is_first_segment, is_last && strip.is_last_segment},
        block_starts[node_count],
        nodes};
    (config.dtype == DType::kF32 ? AttendBlock<float> : AttendBlock<double>)(config, arrays, block,
                                                                             state);
    entry += block.entry_count;
    if (is_last) node += node_count;
  }
}

}  // namespace jaxops::cpu::JAXOPS_ISA
