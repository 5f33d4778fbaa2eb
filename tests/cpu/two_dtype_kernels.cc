// Replaces every build of simd/kernels.cc, since those take minutes under a sanitizer.
#include "xla_ffi/cpu/simd/table.h"

namespace jaxops::cpu {

static const Kernels& GetTwoDtypeKernels(DType type) {
  using namespace JAXOPS_ISA;
  return type == DType::kBF16 ? kKernels<BFloat16> : kExtendedKernels<NativeElement<float>>;
}

const Kernels& baseline::GetKernels(DType type) { return GetTwoDtypeKernels(type); }
const Kernels& avx2::GetKernels(DType type) { return GetTwoDtypeKernels(type); }
const Kernels& avx512::GetKernels(DType type) { return GetTwoDtypeKernels(type); }

}  // namespace jaxops::cpu
