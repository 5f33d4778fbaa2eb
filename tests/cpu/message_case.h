// One random call of PassMessages, checked against plain loops over the entries and the features.
#pragma once

#include <array>
#include <deque>
#include <utility>

#include "tests/cpu/fuzz_case.h"

namespace jaxops::fuzz {

template <class Index>
class MessageCase {
 public:
  MessageCase(Random& random, DType dtype, const cpu::Executor& executor)
      : random_(random), executor_(executor), dtype_(dtype), pattern_(random) {
    int64_t budget = 100'000 / (1 + pattern_.capacity + pattern_.row_count + pattern_.column_count);
    for (int axis = kInnerAxis; axis >= 0; --axis) {
      sizes_[axis] =
          1 + random.NextBelow(std::clamp<int64_t>(budget, 1, axis == kInnerAxis ? 90 : 3));
      budget /= sizes_[axis];
    }
  }

  // Returns whether the operation accepted its indices.
  bool Run(Corruption corruption) {
    OwnedIndex<Index> owned = pattern_.MakeIndex<Index>(false);
    if (corruption != Corruption::kNone) {
      const std::pair<std::vector<Index>*, int64_t> targets[] = {
          {&owned.indptr, pattern_.capacity + 1},
          {&owned.indices, pattern_.column_count},
          {&owned.value_indices, pattern_.capacity}};
      const auto [array, bound] = targets[random_.NextBelow(3)];
      CorruptIndices(random_, *array, bound, corruption == Corruption::kInRange);
    }
    MessageProblem<Index> problem{{}, owned.Get()};
    const int64_t result_choice = random_.NextBelow(3);
    const Operand left = MakeOperand(Domain::kColumn, dtype_);
    if (result_choice != 0) problem.by_row = MakeProduct(left, Domain::kSlot, Domain::kRow);
    if (result_choice != 1) problem.by_slot = MakeProduct(left, Domain::kRow, Domain::kSlot);

    const bool is_accepted = cpu::PassMessages(problem, executor_);
    Require(is_accepted || cpu::FindViolation(problem), "rejected valid indices");
    if (!is_accepted || corruption == Corruption::kInRange) return is_accepted;
    for (const auto& [out, expected] : results_) {
      Require(out->Matches(expected), "the result differs from the reference");
    }
    return true;
  }

 private:
  using Position = std::array<int64_t, kFeatureRank>;

  struct Operand {
    FeatureArray layout;
    Array* values;
    int64_t size;

    int64_t GetOffset(const Entry& entry, const Position& position) const {
      const int64_t rows[] = {0, entry.row, entry.col, entry.slot};
      return std::inner_product(position.begin(), position.end(), layout.strides,
                                rows[int(layout.domain)] * layout.width);
    }
  };

  Operand MakeOperand(Domain domain, DType dtype, bool may_broadcast = true) {
    FeatureArray layout{{}, domain, 1};
    for (int axis = kInnerAxis; axis >= 0; --axis) {
      if (sizes_[axis] == 1 || (may_broadcast && broadcasts_ && random_.IsOneIn(3))) continue;
      layout.strides[axis] = std::exchange(layout.width, layout.width * sizes_[axis]);
    }
    const int64_t lengths[] = {0, pattern_.row_count, pattern_.column_count, pattern_.capacity};
    const int64_t size = lengths[int(domain)] * layout.width;
    layout.buffer.data = arrays_.emplace_back(random_, dtype, size).data();
    return {layout, &arrays_.back(), size};
  }

  MessageProduct MakeProduct(const Operand& left, Domain right_domain, Domain out_domain) {
    const bool is_max = out_domain == Domain::kRow && random_.IsOneIn(3);
    const bool is_add = random_.IsOneIn(4), has_right = !random_.IsOneIn(4);
    const bool has_selection = !is_max && random_.IsOneIn(4);
    const DType out_dtype = random_.IsOneIn(2) ? dtype_ : GetAccumulationDType(dtype_);
    const Operand right = MakeOperand(has_right ? right_domain : Domain::kAbsent, dtype_),
                  selection =
                      MakeOperand(has_selection ? Domain::kRow : Domain::kAbsent, DType::kS32),
                  out = MakeOperand(out_domain, out_dtype, !is_max),
                  arg_indices =
                      MakeOperand(is_max ? out_domain : Domain::kAbsent, DType::kS32, false);

    Scalars expected(out.size);
    std::vector<bool> is_written(out.size);
    for (const Entry& entry : pattern_.entries) {
      for (int64_t i = 0; i < sizes_[0] * sizes_[1] * sizes_[2]; ++i) {
        const Position position = {i / sizes_[2] / sizes_[1], i / sizes_[2] % sizes_[1],
                                   i % sizes_[2]};
        const auto load = [&](const Operand& operand) {
          return (*operand.values)[operand.GetOffset(entry, position)].real();
        };
        if (has_selection && load(selection) != entry.slot + 1) continue;
        const double message = !has_right ? load(left)
                               : is_add   ? load(left) + load(right)
                                          : load(left) * load(right);
        const int64_t offset = out.GetOffset(entry, position);
        const double previous = expected[offset].real();
        expected[offset] =
            is_max && is_written[offset] ? std::max(previous, message) : previous + message;
        is_written[offset] = true;
      }
    }
    results_.emplace_back(out.values, std::move(expected));
    return {{sizes_[0], sizes_[1], sizes_[2]},
            left.layout,
            right.layout,
            selection.layout,
            out.layout,
            dtype_,
            out_dtype,
            is_add,
            is_max ? Reduction::kMax : Reduction::kSum,
            arg_indices.layout.buffer};
  }

  Random& random_;
  const cpu::Executor& executor_;
  const DType dtype_;
  const Pattern pattern_;
  const bool broadcasts_ = random_.IsOneIn(2);
  Position sizes_;
  std::deque<Array> arrays_;
  std::vector<std::pair<Array*, Scalars>> results_;
};

}  // namespace jaxops::fuzz
