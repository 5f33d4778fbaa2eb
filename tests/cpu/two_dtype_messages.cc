// Replaces every build of simd/messages.cc, as two_dtype_kernels.cc does for simd/kernels.cc.
#include "xla_ffi/cpu/simd/messages.h"

namespace jaxops::cpu {

static MessageKernel SelectTwoDtypeKernel(const MessageProduct& product) {
  using namespace JAXOPS_ISA;
  return product.dtype == DType::kBF16 ? SelectElementKernel<BFloat16>(product)
                                       : SelectElementKernel<NativeElement<float>>(product);
}

MessageKernel baseline::SelectMessageKernel(const MessageProduct& product) {
  return SelectTwoDtypeKernel(product);
}
MessageKernel avx2::SelectMessageKernel(const MessageProduct& product) {
  return SelectTwoDtypeKernel(product);
}
MessageKernel avx512::SelectMessageKernel(const MessageProduct& product) {
  return SelectTwoDtypeKernel(product);
}

}  // namespace jaxops::cpu
