// The kernels that combine the long rows of every operation that sums.
#include "xla_ffi/cuda/combine.cuh"
#include "xla_ffi/cuda/outputs.cuh"

namespace jaxops::cuda {

#define JAXOPS_INSTANTIATE(T, V)                                                                 \
  template void LaunchCombine(cudaStream_t, const RowOutput<SumReducer<T, V>>&, const Schedule&, \
                              int64_t, const FailureHandler&)

JAXOPS_INSTANTIATE(float, 1);
JAXOPS_INSTANTIATE(float, 4);
JAXOPS_INSTANTIATE(__half, 1);
JAXOPS_INSTANTIATE(__half, 8);
JAXOPS_INSTANTIATE(__nv_bfloat16, 1);
JAXOPS_INSTANTIATE(__nv_bfloat16, 8);
JAXOPS_INSTANTIATE(double, 1);
JAXOPS_INSTANTIATE(double, 2);
JAXOPS_INSTANTIATE(Complex<float>, 1);
JAXOPS_INSTANTIATE(Complex<double>, 1);
JAXOPS_INSTANTIATE(uint32_t, 1);
JAXOPS_INSTANTIATE(uint64_t, 1);

}  // namespace jaxops::cuda
