#include "xla_ffi/cuda/plan.h"

#include <algorithm>
#include <bit>
#include <stdexcept>
#include <string>

namespace jaxops::cuda {
namespace {

// Kernels hold the size of a dense row in 32 bits.
constexpr int64_t kMaxRowBytes = int64_t{1} << 31;

// Padding reads and writes each row of the operand once, so it needs this many entries for each.
constexpr int64_t kMinReuseForPadding = 3;

// Short segments give a small matrix enough subwarps. Long ones leave fewer partial results.
constexpr struct {
  int64_t min_entry_count;
  int segment_length;
} kSegmentLengths[] = {{30'000'000, 256}, {10'000'000, 128}, {2'000'000, 64}, {0, 32}};

// Segments grow until the partial results take at most twice this, or twice the result.
constexpr int64_t kPartialBudgetBytes = 32 << 20;
// Keeps the indices of segments and partial results within 32 bits.
constexpr int64_t kMaxFullSegmentCount = 1 << 29;

// An operand of this size far exceeds L2, and narrower tiles then keep more of its rows there.
constexpr int64_t kMinOperandBytesForNarrowTiles = 256 << 20;

// Where values that are out of order exceed L2, one pass both reads and writes a random sector for
// each entry. That outweighs the gather that it saves, unless rows are longer than this.
constexpr int64_t kMaxCachedValueBytes = 40 << 20;
constexpr int64_t kMaxRowBytesForTwoPasses = 128;

int64_t RoundUpToPowerOfTwo(int64_t value) { return std::bit_ceil<uint64_t>(value); }

bool IsMinMaxGradient(Operation operation) {
  return operation == Operation::kMinMaxDenseGradient ||
         operation == Operation::kMinMaxValuesGradient;
}

int SelectVectorLength(Operation operation, const ProblemSize& size) {
  if (!IsRealFloating(size.dtype) || size.width == 1) return 1;
  const int length = kVectorBytes / GetByteWidth(size.dtype);
  if (size.width % length == 0) return length;
  const bool is_reused =
      size.batch_size * size.capacity >= kMinReuseForPadding * size.operand_row_count;
  return is_reused && !IsMinMaxGradient(operation) ? length : 1;
}

// Independent of the operation, so that the operations on one matrix share a schedule.
int SelectSegmentLength(const ProblemSize& size) {
  const int preferred = std::ranges::find_if(kSegmentLengths, [&](const auto& rule) {
                          return size.batch_size * size.capacity >= rule.min_entry_count;
                        })->segment_length;
  const int64_t length = SelectVectorLength(Operation::kSpmm, size);
  const int64_t padded_width = CeilDiv(size.width, length) * length;
  const int64_t partial_bytes =
      size.batch_size * padded_width * GetByteWidth(GetAccumulationDType(size.dtype));
  const int64_t budget = kPartialBudgetBytes / std::max<int64_t>(partial_bytes, 1);
  const int64_t max_count =
      std::clamp<int64_t>(std::max(size.row_count, budget), 1, kMaxFullSegmentCount);
  return std::clamp<int64_t>(RoundUpToPowerOfTwo(CeilDiv(size.capacity, max_count)), preferred,
                             kMaxSegmentLength);
}

// A lane loads four entries at a time, so most rows take one iteration.
int SelectNarrowLaneCount(const ProblemSize& size) {
  const int64_t mean_length = CeilDiv(size.capacity, std::max<int64_t>(size.row_count, 1));
  return std::clamp<int64_t>(RoundUpToPowerOfTwo(mean_length / 4), 2, 16);
}

void SelectWideShape(Plan& plan) {
  const ProblemSize& size = plan.size;
  plan.vector_length = SelectVectorLength(plan.operation, size);
  const int64_t vector_count = RoundUpToPowerOfTwo(plan.GetVectorCount());
  // Fewer lanes take fewer shuffles for each dot product.
  const bool has_dots = HasDots(plan.operation);
  if (has_dots && !IsMinMaxGradient(plan.operation) && plan.vector_length > 1 &&
      vector_count >= kWarpSize) {
    plan.vectors_per_lane = 2;
  }
  const int64_t operand_bytes = size.operand_row_count * size.width * GetByteWidth(size.dtype);
  const bool has_narrow_tiles = !has_dots && operand_bytes >= kMinOperandBytesForNarrowTiles;
  plan.lane_count = std::clamp<int64_t>(vector_count / plan.vectors_per_lane, kMinWideLaneCount,
                                        has_narrow_tiles ? kWarpSize / 2 : kWarpSize);
}

}  // namespace

int64_t Plan::GetPartialBytes() const {
  const int64_t sum_bytes =
      GetVectorCount() * vector_length * GetByteWidth(GetAccumulationDType(size.dtype));
  switch (operation) {
    case Operation::kSddmm:
    case Operation::kMinMaxValuesGradient:
      return 0;
    case Operation::kAttention:  // Two vectors, or one with a maximum and a sum.
    case Operation::kMinMax:     // A value, and its arg index padded to the same size.
    case Operation::kSoftmax:    // A maximum and a sum.
      return 2 * sum_bytes;
    default:
      return sum_bytes;
  }
}

Plan MakePlan(Operation operation, const ProblemSize& size) {
  if (size.width > kMaxRowBytes / GetByteWidth(size.dtype)) {
    throw std::invalid_argument("on a GPU, expected a dense row of at most 2**31 bytes, got " +
                                std::to_string(size.width) + " elements of " +
                                std::to_string(GetByteWidth(size.dtype)) + " bytes");
  }
  Plan plan{.operation = operation, .size = size, .segment_length = SelectSegmentLength(size)};
  plan.is_narrow =
      size.width == 1 && operation != Operation::kSpmmBackward && !IsMinMaxGradient(operation);
  if (plan.is_narrow) {
    plan.lane_count = SelectNarrowLaneCount(size);
  } else {
    SelectWideShape(plan);
  }
  return plan;
}

bool ShouldFuseGradients(const ProblemSize& size, bool has_value_indices) {
  const int64_t element_bytes = GetByteWidth(size.dtype);
  const bool has_cached_values = size.capacity * element_bytes <= kMaxCachedValueBytes;
  return IsRealFloating(size.dtype) && (!has_value_indices || has_cached_values ||
                                        size.width * element_bytes > kMaxRowBytesForTwoPasses);
}

}  // namespace jaxops::cuda
