// Moves values between the slots of two patterns.
#include <algorithm>
#include <array>

#include "xla_ffi/cpu/algebra.h"
#include "xla_ffi/cpu/drivers/arithmetic_type.h"
#include "xla_ffi/cpu/plan/partition.h"

namespace jaxops::cpu {

template <class Index>
bool Solve(const GatherSlotsProblem<Index>& problem, const Executor& executor) {
  constexpr int64_t kCostPerSlot = 2;
  const int64_t slot_count = problem.operand.slot_count;
  const int64_t cost = kCostPerSlot * slot_count, chunk_count = CountChunks(cost);
  return ParallelFor(executor, chunk_count, cost, [&](int64_t chunk) {
    bool is_valid = true;
    DispatchByteWidth(problem.dtype, [&](auto byte_width) {
      using Element = std::array<std::byte, byte_width>;
      const auto* const values = reinterpret_cast<const Element*>(problem.operand.values);
      auto* const out = reinterpret_cast<Element*>(problem.out);
      const Index* const slots = problem.operand.slots;
      const uint64_t capacity = problem.capacity;
      const int64_t end = GetSplitPoint(slot_count, chunk_count, chunk + 1);
      for (int64_t i = GetSplitPoint(slot_count, chunk_count, chunk); i < end; ++i) {
        if (const int64_t slot = slots[i]; uint64_t(slot) < capacity) [[likely]] {
          out[i] = values[slot];
        } else {
          out[i] = {};
          is_valid &= slot >= 0;
        }
      }
    });
    return is_valid;
  });
}

// Serial, so that each sum takes its terms in order.
template <class Index>
bool Solve(const SumSlotsProblem<Index>& problem, const Executor&) {
  bool is_valid = true;
  DispatchArithmeticType(problem.dtype, [&]<class T>(T zero) {
    auto* const out = reinterpret_cast<T*>(problem.out);
    const uint64_t capacity = problem.capacity;
    std::fill_n(out, capacity, zero);
    for (const auto [slot_count, slots, bytes] : problem.operands) {
      const auto* const values = reinterpret_cast<const T*>(bytes);
      for (int64_t i = 0; i < slot_count; ++i) {
        if (const int64_t slot = slots[i]; uint64_t(slot) < capacity) [[likely]] {
          out[slot] += values[i];
        } else {
          is_valid &= slot >= 0;
        }
      }
    }
  });
  return is_valid;
}

template bool Solve(const GatherSlotsProblem<int32_t>&, const Executor&);
template bool Solve(const GatherSlotsProblem<int64_t>&, const Executor&);
template bool Solve(const SumSlotsProblem<int32_t>&, const Executor&);
template bool Solve(const SumSlotsProblem<int64_t>&, const Executor&);

}  // namespace jaxops::cpu
