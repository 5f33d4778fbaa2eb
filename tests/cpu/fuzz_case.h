// One random call of one CPU operation, checked against plain loops over the entries.
#pragma once

#include <memory>
#include <stdexcept>

#include "tests/cpu/pattern.h"
#include "xla_ffi/cpu/drivers/find_violation.h"
#include "xla_ffi/cpu/operations.h"

namespace jaxops::fuzz {

// In-range corruption describes another valid matrix, so only the sanitizers check those cases.
enum class Corruption { kNone, kOutOfRange, kInRange };

inline void Require(bool condition, const char* message) {
  if (!condition) throw std::runtime_error(message);
}

template <class Index>
class FuzzCase {
 public:
  FuzzCase(Random& random, DType dtype, Corruption corruption, const cpu::Executor& executor)
      : random_(random),
        corruption_(corruption),
        executor_(executor),
        dtype_(dtype),
        out_dtype_(random.IsOneIn(2) ? dtype : GetAccumulationDType(dtype)),
        pattern_(random),
        width_(SelectWidth()),
        csr_index_(pattern_.MakeIndex<Index>(false)),
        csc_index_(pattern_.MakeIndex<Index>(true)),
        values_(random, dtype, pattern_.capacity),
        u_(random, dtype, pattern_.row_count * width_),
        v_(random, dtype, pattern_.column_count * width_),
        spmm_out_(random, out_dtype_, pattern_.row_count * width_),
        sddmm_out_(random, out_dtype_, pattern_.capacity) {}

  // Returns whether the operation accepted its indices.
  bool Run() {
    constexpr bool (FuzzCase::* kOperations[])() = {
        &FuzzCase::TestSpmm,      &FuzzCase::TestSpmm,        &FuzzCase::TestSpmm,
        &FuzzCase::TestAddmm,     &FuzzCase::TestMinMax,      &FuzzCase::TestSddmm,
        &FuzzCase::TestFused,     &FuzzCase::TestSoftmax,     &FuzzCase::TestCompress,
        &FuzzCase::TestTranspose, &FuzzCase::TestArgCotangent};
    return (this->*kOperations[random_.NextBelow(std::size(kOperations))])();
  }

 private:
  int64_t SelectWidth() {
    const int64_t max_width = std::min<int64_t>(
        600, 600'000 / (1 + pattern_.capacity + pattern_.row_count + pattern_.column_count));
    return random_.IsOneIn(5) ? 1 : random_.NextBelow(1 + (random_.IsOneIn(3) ? 16 : max_width));
  }

  void Corrupt(std::vector<Index>& array, int64_t bound) {
    if (corruption_ != Corruption::kNone) {
      CorruptIndices(random_, array, bound, corruption_ == Corruption::kInRange);
    }
  }

  CompressedIndex<Index> Corrupt(OwnedIndex<Index>& owned) {
    const int64_t array_choice = random_.NextBelow(owned.value_indices.empty() ? 2 : 3);
    if (array_choice == 0) Corrupt(owned.indptr, pattern_.capacity + 1);
    if (array_choice == 1) Corrupt(owned.indices, owned.column_count);
    if (array_choice == 2) Corrupt(owned.value_indices, pattern_.capacity);
    return owned.Get();
  }

  // Corruption that was accepted must be in elements that the operation never read.
  template <class Source>
  bool CheckOutcome(bool is_accepted, const Source& source, bool is_correct) const {
    Require(is_accepted || cpu::FindViolation(source), "rejected valid indices");
    Require(!is_accepted || is_correct || corruption_ == Corruption::kInRange,
            "the result differs from the reference");
    return is_accepted;
  }

  SpmmProblem<Index> MakeSpmm(CompressedIndex<Index> index) {
    return {index,   width_,  dtype_, out_dtype_,      values_.data(), v_.data(), spmm_out_.data(),
            nullptr, nullptr, false,  Reduction::kSum, nullptr};
  }

  SddmmProblem<Index> MakeSddmm(CompressedIndex<Index> index) {
    return {index, width_, dtype_, out_dtype_, u_.data(), v_.data(), sddmm_out_.data()};
  }

  Scalars ComputeExpectedSpmm(bool column_major = false) const {
    Scalars sums(pattern_.row_count * width_);
    for (const auto [row, col, slot] : pattern_.entries) {
      for (int64_t i = 0; i < width_; ++i) {
        sums[column_major ? i * pattern_.row_count + row : row * width_ + i] +=
            values_[slot] * v_[column_major ? i * pattern_.column_count + col : col * width_ + i];
      }
    }
    return sums;
  }

  Scalars ComputeExpectedSddmm() const {
    Scalars sums(pattern_.capacity);
    for (const auto [row, col, slot] : pattern_.entries) {
      for (int64_t i = 0; i < width_; ++i) {
        sums[slot] += u_[row * width_ + i] * v_[col * width_ + i];
      }
    }
    return sums;
  }

  void MaybeInsertNans() {
    for (Array* operand : {&values_, &u_, &v_}) operand->MaybeInsertNans(random_);
  }

  // Includes `csc_index` if the values are in its order.
  SpmmProblem<Index> MakeCorruptedSpmm() {
    const bool has_csc_index = pattern_.layout == Layout::kByColumn;
    Corrupt(has_csc_index && random_.IsOneIn(2) ? csc_index_ : csr_index_);
    SpmmProblem<Index> problem = MakeSpmm(csr_index_.Get());
    if (has_csc_index) problem.csc_index = csc_index_.Get();
    return problem;
  }

  bool TestSpmm() {
    MaybeInsertNans();
    SpmmProblem<Index> problem = MakeCorruptedSpmm();
    problem.column_major = random_.IsOneIn(3);
    const bool is_accepted = cpu::Spmm(problem, executor_);
    return CheckOutcome(is_accepted, problem,
                        spmm_out_.Matches(ComputeExpectedSpmm(problem.column_major)));
  }

  bool TestAddmm() {
    Array alpha(random_, GetAccumulationDType(dtype_), 1),
        beta(random_, GetAccumulationDType(dtype_), 1);
    SpmmProblem<Index> problem = MakeSpmm(Corrupt(csr_index_));
    problem.alpha = alpha.data();
    problem.beta = beta.data();
    Scalars sums = ComputeExpectedSpmm();
    for (size_t i = 0; i < sums.size(); ++i) sums[i] = alpha[0] * sums[i] + beta[0] * spmm_out_[i];
    const bool is_accepted = cpu::Spmm(problem, executor_);
    return CheckOutcome(is_accepted, problem, spmm_out_.Matches(sums));
  }

  bool TestMinMax() {
    if (IsComplex(dtype_)) return TestSpmm();
    const double sign = random_.IsOneIn(2) ? 1 : -1;
    Scalars best(pattern_.row_count * width_);
    std::vector<int32_t> arg_indices(best.size()), actual(best.size());
    std::vector<Index> next = csr_index_.indptr;
    for (const auto [row, col, slot] : pattern_.entries) {
      const int32_t ordinal = ++next[row];
      for (int64_t i = 0, offset = row * width_; i < width_; ++i, ++offset) {
        const Scalar term = values_[slot] * v_[col * width_ + i];
        if (arg_indices[offset] && sign * term.real() <= sign * best[offset].real()) continue;
        best[offset] = term;
        arg_indices[offset] = ordinal;
      }
    }
    SpmmProblem<Index> problem = MakeSpmm(Corrupt(csr_index_));
    problem.reduction = sign > 0 ? Reduction::kMax : Reduction::kMin;
    if (random_.IsOneIn(2)) problem.arg_indices = actual.data();
    const bool is_accepted = cpu::Spmm(problem, executor_);
    return CheckOutcome(is_accepted, problem,
                        spmm_out_.Matches(best) && (!problem.arg_indices || actual == arg_indices));
  }

  bool TestSddmm() {
    MaybeInsertNans();
    const bool is_accepted = cpu::Sddmm(MakeSddmm(Corrupt(csr_index_)), executor_);
    return CheckOutcome(is_accepted, csr_index_.Get(), sddmm_out_.Matches(ComputeExpectedSddmm()));
  }

  bool TestFused() {
    MaybeInsertNans();
    const SpmmProblem<Index> problem = MakeCorruptedSpmm();
    const bool is_accepted = cpu::SpmmAndSddmm(problem, MakeSddmm(problem.csr_index), executor_);
    return CheckOutcome(
        is_accepted, problem,
        spmm_out_.Matches(ComputeExpectedSpmm()) && sddmm_out_.Matches(ComputeExpectedSddmm()));
  }

  bool TestSoftmax() {
    if (dtype_ != DType::kF32 && dtype_ != DType::kF64) return TestSddmm();
    Array tangents(random_, dtype_, pattern_.capacity);
    const bool is_tangent = random_.IsOneIn(2);
    const auto term = [&](int64_t slot) {
      return is_tangent ? values_[slot] * tangents[slot] : std::exp(values_[slot]);
    };
    Scalars totals(pattern_.row_count), expected(pattern_.capacity);
    for (const auto [row, col, slot] : pattern_.entries) totals[row] += term(slot);
    for (const auto [row, col, slot] : pattern_.entries) {
      expected[slot] =
          is_tangent ? term(slot) - values_[slot] * totals[row] : term(slot) / totals[row];
    }
    const SoftmaxProblem<Index> problem{Corrupt(csr_index_), dtype_, values_.data(),
                                        is_tangent ? tangents.data() : nullptr, sddmm_out_.data()};
    const bool is_accepted = cpu::Softmax(problem, executor_);
    return CheckOutcome(is_accepted, problem.csr_index,
                        sddmm_out_.Matches(expected, is_tangent ? 0 : 1e-4));
  }

  bool TestArgCotangent() {
    if (dtype_ != DType::kF32 && dtype_ != DType::kF64) return TestMinMax();
    const bool of_values = random_.IsOneIn(2);
    const CompressedIndex<Index> valid_index = csr_index_.Get();
    std::vector<int32_t> arg_indices(pattern_.row_count * width_);
    Scalars sums(of_values ? pattern_.capacity : pattern_.column_count * width_);
    for (size_t offset = 0; offset < arg_indices.size(); ++offset) {
      const Index* const row = valid_index.indptr + offset / width_;
      if (row[0] == row[1] || random_.IsOneIn(8)) continue;
      const int64_t entry = row[0] + random_.NextBelow(row[1] - row[0]);
      const int64_t slot = valid_index.value_indices ? valid_index.value_indices[entry] : entry;
      const int64_t b_offset = valid_index.indices[entry] * width_ + offset % width_;
      arg_indices[offset] = entry + 1;
      sums[of_values ? slot : b_offset] += u_[offset] * (of_values ? v_[b_offset] : values_[slot]);
    }
    if (corruption_ != Corruption::kNone && random_.IsOneIn(2)) {
      CorruptIndices(random_, arg_indices, pattern_.capacity + 1,
                     corruption_ == Corruption::kInRange);
    } else {
      Corrupt(csr_index_);
    }
    Array out(random_, dtype_, sums.size());
    const ArgCotangentProblem<Index> problem{csr_index_.Get(),
                                             width_,
                                             dtype_,
                                             of_values,
                                             arg_indices.data(),
                                             u_.data(),
                                             of_values ? v_.data() : values_.data(),
                                             out.data()};
    const bool is_accepted = cpu::ScatterArgCotangent(problem, executor_);
    return CheckOutcome(is_accepted, problem, out.Matches(sums));
  }

  // Runs build(buffers), and compares the buffers with `expected`.
  template <class Source, class Build>
  bool CheckBuiltIndex(OwnedIndex<Index> expected, const Source& source, const Build& build) {
    if (expected.value_indices.empty()) {
      expected.value_indices.resize(pattern_.capacity);
      std::iota(expected.value_indices.begin(), expected.value_indices.end(), 0);
    }
    std::vector<Index> indptr(expected.indptr.size(), -1), indices(pattern_.capacity, -1),
        value_indices = indices;
    const bool is_accepted =
        build(CompressedIndexBuffers<Index>{indptr.data(), indices.data(), value_indices.data()});
    return CheckOutcome(is_accepted, source,
                        indptr == expected.indptr && indices == expected.indices &&
                            value_indices == expected.value_indices);
  }

  bool TestCompress() {
    std::vector<Index> row(pattern_.capacity, -1), col = row;
    const auto mask = std::make_unique<bool[]>(pattern_.capacity);
    for (const Entry& entry : pattern_.entries) {
      row[entry.slot] = entry.row;
      col[entry.slot] = entry.col;
      mask[entry.slot] = true;
    }
    random_.IsOneIn(2) ? Corrupt(row, pattern_.row_count) : Corrupt(col, pattern_.column_count);
    const Coordinates<Index> coordinates{pattern_.row_count, pattern_.column_count,
                                         pattern_.capacity,  row.data(),
                                         col.data(),         mask.get()};
    return CheckBuiltIndex(csr_index_, coordinates,
                           [&](auto out) { return cpu::Compress(coordinates, out, executor_); });
  }

  bool TestTranspose() {
    if (pattern_.layout != Layout::kByRow) return TestCompress();
    const CompressedIndex<Index> index = Corrupt(csr_index_);
    return CheckBuiltIndex(csc_index_, index,
                           [&](auto out) { return cpu::Transpose(index, out, executor_); });
  }

  Random& random_;
  const Corruption corruption_;
  const cpu::Executor& executor_;
  const DType dtype_, out_dtype_;
  const Pattern pattern_;
  const int64_t width_;
  OwnedIndex<Index> csr_index_, csc_index_;
  Array values_, u_, v_, spmm_out_, sddmm_out_;
};

}  // namespace jaxops::fuzz
