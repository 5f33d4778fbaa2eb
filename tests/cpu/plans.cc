// Exposes the planner to ctypes, on stub machines with stub kernel tables.
#include <cstring>
#include <string>
#include <string_view>

#include "xla_ffi/cpu/plan/planner.h"

namespace jaxops::cpu {
namespace {

struct StubProcessor {
  Machine machine;
  Kernels float32_kernels;
};

StubProcessor MakeProcessor(std::string_view name) {
  if (name == "zen3") {
    return {{512 << 10, 12 << 20, false, kDefaultTuning},
            {.lanes = 8,
             .max_vectors = 13,
             .can_prefetch_alternate_lines = true,
             .max_inode_vectors = 4}};
  }
  const Kernels avx512{.lanes = 16, .max_vectors = 16, .max_inode_vectors = 8};
  if (name == "skylake") return {{1 << 20, 32 << 20, false, kIntelTuning}, avx512};
  return {{2 << 20, 64 << 20, true, kIntelTuning}, avx512};
}

std::optional<Plan> SelectPlan(const Planner& planner, std::string_view operation) {
  if (operation == "spmm") return planner.PlanSpmm();
  if (operation == "sddmm") return planner.PlanSddmm();
  if (operation == "fused") {
    return planner.ShouldFuse() ? std::optional(planner.PlanFused()) : std::nullopt;
  }
  return operation == "scatter" ? planner.PlanScatter() : planner.PlanFusedScatter();
}

}  // namespace

// `sizes` has row_count, column_count, nnz and width. `flags` names the booleans that are set.
extern "C" const char* format_plan(const char* processor_name, const char* operation,
                                   const int64_t* sizes, const char* flags) {
  const auto has_flag = [&](const char* flag) { return std::strstr(flags, flag) != nullptr; };
  const ProblemStats stats{sizes[0],
                           sizes[1],
                           sizes[2],
                           sizes[3],
                           DType::kF32,
                           has_flag("value_indices"),
                           has_flag("banded"),
                           has_flag("inodes"),
                           has_flag("column_major"),
                           has_flag("max") ? Reduction::kMax : Reduction::kSum};
  const StubProcessor processor = MakeProcessor(processor_name);
  const auto plan = SelectPlan({stats, processor.machine, processor.float32_kernels}, operation);
  static std::string text;
  text = plan ? FormatPlan(*plan) : "none";
  return text.c_str();
}

static CompressedIndex<int32_t> MakeSquareIndex(int size, const int32_t* indptr,
                                                const int32_t* indices) {
  return {size, size, indptr[size], indptr, indices, nullptr};
}

extern "C" int has_column_locality(int size, const int32_t* indptr, const int32_t* indices) {
  return HasColumnLocality(MakeSquareIndex(size, indptr, indices));
}

extern "C" int has_inodes(int size, const int32_t* indptr, const int32_t* indices) {
  return HasInodes(MakeSquareIndex(size, indptr, indices));
}

}  // namespace jaxops::cpu
