#include "xla_ffi/cpu/algebra_handlers.h"

#include <algorithm>
#include <initializer_list>
#include <optional>

#include "xla_ffi/cpu/algebra.h"

namespace jaxops::cpu {
namespace {

template <class Index>
std::optional<IndexViolation> FindFirstViolation(
    std::initializer_list<CompressedIndex<Index>> indices) {
  for (const CompressedIndex<Index>& index : indices) {
    if (auto violation = FindViolation(index)) return violation;
  }
  return std::nullopt;
}

template <class Index>
std::optional<IndexViolation> FindNegativeSlot(const SlotOperand<Index>& operand,
                                               int64_t capacity) {
  const Index *const begin = operand.slots, *const end = begin + operand.slot_count;
  const Index* const slot = std::find_if(begin, end, [](Index value) { return value < 0; });
  if (slot == end) return std::nullopt;
  return GetViolation(CheckIndex(IndexArray::kSelection, begin, slot - begin, capacity + 1));
}

// For a problem whose operands are valid. It is solved again, since the failure of another batch
// element may have cancelled it.
template <class Problem>
std::optional<IndexViolation> FindOverflow(const Problem& problem) {
  if (Solve(problem, Executor())) return std::nullopt;
  const auto& out = problem.out;
  const int64_t nnz = out.indptr[out.row_count];
  return GetViolation(
      {IndexArray::kResultIndptr, out.row_count, nnz, 0, std::min(out.capacity + 1, nnz)});
}

}  // namespace

template <class Index>
std::optional<IndexViolation> FindViolation(const MergeProblem<Index>& problem) {
  const auto violation = FindFirstViolation({problem.a, problem.b});
  return violation ? violation : FindOverflow(problem);
}

template <class Index>
std::optional<IndexViolation> FindViolation(const SelectRowsProblem<Index>& problem) {
  for (int64_t i = 0; i < problem.out.row_count; ++i) {
    const IndexCheck check =
        CheckIndex(IndexArray::kSelection, problem.rows, i, problem.a.row_count);
    if (auto violation = GetViolation(check)) return violation;
  }
  const auto violation = FindViolation(problem.a);
  return violation ? violation : FindOverflow(problem);
}

template <class Index>
std::optional<IndexViolation> FindViolation(const SpgemmPatternProblem<Index>& problem) {
  const auto violation = FindFirstViolation({problem.a, problem.b});
  return violation ? violation : FindOverflow(problem);
}

template <class Index>
std::optional<IndexViolation> FindViolation(const SpgemmValuesProblem<Index>& problem) {
  return FindFirstViolation({problem.a, problem.b, problem.c});
}

template <class Index>
std::optional<IndexViolation> FindViolation(const GatherSlotsProblem<Index>& problem) {
  return FindNegativeSlot(problem.operand, problem.capacity);
}

template <class Index>
std::optional<IndexViolation> FindViolation(const SumSlotsProblem<Index>& problem) {
  const auto violation = FindNegativeSlot(problem.operands[0], problem.capacity);
  return violation ? violation : FindNegativeSlot(problem.operands[1], problem.capacity);
}

namespace {

// Decodes buffers against the batch and the index dtype of a call's first result.
class AlgebraDecoder {
 public:
  AlgebraDecoder(const Context& context, const Buffer& indices)
      : decoder_("out", *context.GetResult(0), 1), index_dtype_(indices.element_type()) {
    for (size_t i = 1; i < context.results.size(); ++i) {
      RequireBatchShape("out", *context.GetResult(i), 1,
                        GetBatchShape("out", *context.GetResult(0), 1));
    }
  }

  IndexedCall DecodeIndex(const IndexOperands& index, int64_t column_count,
                          std::optional<int64_t> row_count = std::nullopt) const {
    RequireDType("indices", index.indices, {index_dtype_});
    if (row_count) DecodeIndexVector("indptr", index.indptr, *row_count + 1);
    return decoder_.MakeIndexedCall(index, column_count);
  }

  // For an operation on `slots` alone, with no pattern.
  Call MakeCall(const Buffer& slots) const {
    return decoder_.MakeCall(0, 0, GetDimension("slots", slots, -1), "slots", slots);
  }

  BatchedBuffer DecodeIndexVector(const char* name, const Buffer& buffer, int64_t length) const {
    return decoder_.MakeBuffer(name, buffer, index_dtype_, {length});
  }

  BatchedBuffer DecodeValues(const char* name, const Buffer& buffer, const Buffer& out,
                             int64_t length) const {
    return decoder_.MakeBuffer(name, buffer, out.element_type(), {length});
  }

 private:
  Decoder decoder_;
  xla::ffi::DataType index_dtype_;
};

template <class Index>
PatternBuffers<Index> GetPatternBuffers(const IndexedCall& out, int64_t batch_index) {
  const auto buffers = out.csr_index.GetBuffers<Index>(out.batch, batch_index);
  return {out.row_count, out.capacity, buffers.indptr, buffers.indices};
}

template <class MakeProblem>
struct AlgebraCall : Call {
  MakeProblem make_problem;

  template <class Index>
  auto GetProblem(int64_t batch_index) const {
    return make_problem(Index{}, batch_index);
  }
};

// Solves make_problem(Index{}, batch_index) for each batch element. `call` gives the batch, and the
// sizes that estimate the cost.
template <class MakeProblem>
void SolveBatch(const Context& context, const Call& call, const MakeProblem& make_problem) {
  RunBatch(context, AlgebraCall<MakeProblem>{call, make_problem}, 1,
           [](const auto& problem, int64_t, const Executor& executor) {
             return Solve(problem, executor);
           });
}

struct BatchedSlotOperand {
  int64_t slot_count;
  BatchedBuffer slots, values;

  template <class Index>
  SlotOperand<Index> Select(const Batch& batch, int64_t batch_index) const {
    return {slot_count, batch.GetData<Index>(slots, batch_index),
            batch.GetData(values, batch_index)};
  }
};

BatchedSlotOperand DecodeSlotOperand(const AlgebraDecoder& decoder, Buffer values, Buffer slots,
                                     int64_t value_count, Buffer out) {
  const int64_t slot_count = GetDimension("slots", slots, -1);
  RequireNoOverlap(out, "values", values);
  return {slot_count, decoder.DecodeIndexVector("slots", slots, slot_count),
          decoder.DecodeValues("values", values, out, value_count)};
}

}  // namespace

void RunGatherSlots(const Context& context, Buffer values, Buffer slots, Result out) {
  const AlgebraDecoder decoder(context, slots);
  const int64_t capacity = GetDimension("values", values, -1);
  const BatchedSlotOperand operand = DecodeSlotOperand(decoder, values, slots, capacity, *out);
  const BatchedBuffer results = decoder.DecodeValues("out", *out, *out, operand.slot_count);
  const Call call = decoder.MakeCall(slots);
  const DType dtype = GetDType(*out, "out");
  SolveBatch(context, call, [&]<class Index>(Index, int64_t i) {
    return GatherSlotsProblem<Index>{operand.Select<Index>(call.batch, i), capacity, dtype,
                                     call.batch.GetData(results, i)};
  });
}

void RunSumSlots(const Context& context, Buffer a_values, Buffer a_slots, Buffer b_values,
                 Buffer b_slots, Result out) {
  const AlgebraDecoder decoder(context, a_slots);
  const auto decode_terms = [&](Buffer values, Buffer slots) {
    return DecodeSlotOperand(decoder, values, slots, GetDimension("slots", slots, -1), *out);
  };
  const BatchedSlotOperand a = decode_terms(a_values, a_slots), b = decode_terms(b_values, b_slots);
  const int64_t capacity = GetDimension("out", *out, -1);
  const BatchedBuffer sums = decoder.DecodeValues("out", *out, *out, capacity);
  const Call call = decoder.MakeCall(a_slots);
  const DType dtype = GetDType(*out, "out");
  SolveBatch(context, call, [&]<class Index>(Index, int64_t i) {
    return SumSlotsProblem<Index>{{a.Select<Index>(call.batch, i), b.Select<Index>(call.batch, i)},
                                  capacity,
                                  dtype,
                                  call.batch.GetData(sums, i)};
  });
}

void RunMerge(const Context& context, Buffer a_indptr, Buffer a_indices, Buffer a_value_indices,
              Buffer b_indptr, Buffer b_indices, Buffer b_value_indices, Result indptr,
              Result indices, Result a_inverse, Result b_inverse) {
  const AlgebraDecoder decoder(context, a_indices);
  const auto column_count = context.GetAttribute<int64_t>("column_count");
  const IndexedCall a = decoder.DecodeIndex({a_indptr, a_indices, a_value_indices}, column_count);
  const IndexedCall b =
      decoder.DecodeIndex({b_indptr, b_indices, b_value_indices}, column_count, a.row_count);
  const IndexedCall out = decoder.DecodeIndex({*indptr, *indices, {}}, column_count, a.row_count);
  const BatchedBuffer a_slots = decoder.DecodeIndexVector("a_inverse", *a_inverse, a.capacity);
  const BatchedBuffer b_slots = decoder.DecodeIndexVector("b_inverse", *b_inverse, b.capacity);
  SolveBatch(context, out, [&]<class Index>(Index, int64_t i) {
    return MergeProblem<Index>{
        a.GetCsrIndex<Index>(i), b.GetCsrIndex<Index>(i), GetPatternBuffers<Index>(out, i),
        out.batch.GetData<Index>(a_slots, i), out.batch.GetData<Index>(b_slots, i)};
  });
}

void RunSelectRows(const Context& context, Buffer a_indptr, Buffer a_indices,
                   Buffer a_value_indices, Buffer rows, Result indptr, Result indices,
                   Result source_slots) {
  const AlgebraDecoder decoder(context, a_indices);
  const auto column_count = context.GetAttribute<int64_t>("column_count");
  const IndexedCall a = decoder.DecodeIndex({a_indptr, a_indices, a_value_indices}, column_count);
  const IndexedCall out = decoder.DecodeIndex({*indptr, *indices, {}}, column_count);
  const BatchedBuffer selection = decoder.DecodeIndexVector("rows", rows, out.row_count);
  const BatchedBuffer slots =
      decoder.DecodeIndexVector("source_slots", *source_slots, out.capacity);
  SolveBatch(context, out, [&]<class Index>(Index, int64_t i) {
    return SelectRowsProblem<Index>{a.GetCsrIndex<Index>(i), out.batch.GetData<Index>(selection, i),
                                    GetPatternBuffers<Index>(out, i),
                                    out.batch.GetData<Index>(slots, i)};
  });
}

void RunSpgemmPattern(const Context& context, Buffer a_indptr, Buffer a_indices, Buffer b_indptr,
                      Buffer b_indices, Result indptr, Result indices) {
  const AlgebraDecoder decoder(context, a_indices);
  const auto column_count = context.GetAttribute<int64_t>("column_count");
  const IndexedCall b = decoder.DecodeIndex({b_indptr, b_indices, {}}, column_count);
  const IndexedCall a = decoder.DecodeIndex({a_indptr, a_indices, {}}, b.row_count);
  const IndexedCall out = decoder.DecodeIndex({*indptr, *indices, {}}, column_count, a.row_count);
  SolveBatch(context, out, [&]<class Index>(Index, int64_t i) {
    return SpgemmPatternProblem<Index>{a.GetCsrIndex<Index>(i), b.GetCsrIndex<Index>(i),
                                       GetPatternBuffers<Index>(out, i)};
  });
}

void RunSpgemmValues(const Context& context, Buffer a_indptr, Buffer a_indices, Buffer b_indptr,
                     Buffer b_indices, Buffer c_indptr, Buffer c_indices, Buffer b_values,
                     Buffer other_values, Result out) {
  const AlgebraDecoder decoder(context, a_indices);
  const auto column_count = context.GetAttribute<int64_t>("column_count");
  const auto computes_a = context.GetAttribute<bool>("computes_a");
  const IndexedCall b = decoder.DecodeIndex({b_indptr, b_indices, {}}, column_count);
  const IndexedCall a = decoder.DecodeIndex({a_indptr, a_indices, {}}, b.row_count);
  const IndexedCall c = decoder.DecodeIndex({c_indptr, c_indices, {}}, column_count, a.row_count);
  const BatchedBuffer values[] = {
      decoder.DecodeValues("b_values", b_values, *out, b.capacity),
      decoder.DecodeValues("other_values", other_values, *out, (computes_a ? c : a).capacity),
      decoder.DecodeValues("out", *out, *out, (computes_a ? a : c).capacity)};
  const DType dtype = GetDType(*out, "out");
  SolveBatch(context, c, [&]<class Index>(Index, int64_t i) {
    return SpgemmValuesProblem<Index>{a.GetCsrIndex<Index>(i),
                                      b.GetCsrIndex<Index>(i),
                                      c.GetCsrIndex<Index>(i),
                                      dtype,
                                      computes_a,
                                      c.batch.GetData(values[0], i),
                                      c.batch.GetData(values[1], i),
                                      c.batch.GetData(values[2], i)};
  });
}

}  // namespace jaxops::cpu
