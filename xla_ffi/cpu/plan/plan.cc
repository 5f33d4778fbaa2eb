#include "xla_ffi/cpu/plan/plan.h"

namespace jaxops::cpu {

std::string FormatPlan(const Plan& plan) {
  constexpr const char* kPacking[] = {"", " packing=concurrent", " packing=serial"};
  constexpr const char* kPrefetch[] = {"", " prefetch=alternate_lines:", " prefetch=all_lines:"};
  constexpr const char* kValueAccess[] = {"", " values=pregathered", " values=in_kernel",
                                          " values=in_kernel_aliased"};
  std::string text = "strip_width=" + std::to_string(plan.strip_width);
  text += " chunks=" + std::to_string(plan.chunk_count);
  text += kPacking[static_cast<int>(plan.packing)];
  text += kPrefetch[static_cast<int>(plan.prefetch)];
  if (plan.prefetch_distance > 0) text += std::to_string(plan.prefetch_distance);
  text += kValueAccess[static_cast<int>(plan.value_access)];
  if (plan.has_inodes) text += " inodes";
  if (plan.is_streamed) text += " streamed";
  if (plan.has_fast_gathers) text += " fast_gathers";
  return text;
}

}  // namespace jaxops::cpu
