#include "xla_ffi/common/module.h"

#include <future>
#include <string>

#include "xla_ffi/cuda/attention.h"
#include "xla_ffi/cuda/handlers.h"
#include "xla_ffi/cuda/operations.h"

namespace jaxops::cuda {
namespace {

namespace nb = nanobind;

// The driver's reason why this build cannot run on the device, or an empty string. The current
// device belongs to a thread, so another thread selects it.
std::string ProbeDevice(int device) {
  const auto probe = [device]() -> std::string {
    cudaError_t status = cudaSetDevice(device);
    if (status == cudaSuccess) status = ProbeKernelImage();
    return status == cudaSuccess ? "" : cudaGetErrorString(status);
  };
  return std::async(std::launch::async, probe).get();
}

void DefinePlans(nb::module_& module) {
  nb::enum_<DType>(module, "DType")
      .value("float16", DType::kF16)
      .value("bfloat16", DType::kBF16)
      .value("float32", DType::kF32)
      .value("float64", DType::kF64)
      .value("complex64", DType::kC64)
      .value("complex128", DType::kC128)
      .value("int32", DType::kS32)
      .value("int64", DType::kS64);
  nb::enum_<Operation>(module, "Operation")
      .value("spmm", Operation::kSpmm)
      .value("sddmm", Operation::kSddmm)
      .value("spmm_backward", Operation::kSpmmBackward)
      .value("minmax", Operation::kMinMax)
      .value("minmax_dense_gradient", Operation::kMinMaxDenseGradient)
      .value("minmax_values_gradient", Operation::kMinMaxValuesGradient)
      .value("softmax", Operation::kSoftmax);
  nb::class_<ProblemSize>(module, "ProblemSize")
      .def(nb::init<int64_t, int64_t, int64_t, int64_t, int64_t, DType>(), nb::kw_only(),
           nb::arg("batch_size"), nb::arg("row_count"), nb::arg("capacity"), nb::arg("width"),
           nb::arg("operand_row_count"), nb::arg("dtype"));
  nb::class_<Plan>(module, "Plan")
      .def_ro("segment_length", &Plan::segment_length)
      .def_prop_ro("scratch_bytes", GetScratchBytes);
  module.def("make_plan", MakePlan);
  module.def("make_attention_plan", MakeAttentionPlan, nb::kw_only(), nb::arg("batch_size"),
             nb::arg("row_count"), nb::arg("capacity"), nb::arg("head_count"),
             nb::arg("head_width"), nb::arg("dtype"));
  module.def("should_fuse_gradients", ShouldFuseGradients);
  module.def("get_schedule_word_count", GetScheduleWordCount);
  module.def("get_sort_scratch_bytes", GetSortScratchBytes);
}

}  // namespace
}  // namespace jaxops::cuda

NB_MODULE(_jaxops_cuda, module) {
  using namespace jaxops::cuda;

  jaxops::DefineBackend(module, GetExecuteHandlers());
  module.attr("INITIALIZERS") = jaxops::ConvertToPython(GetInitializeHandlers());
  module.attr("ARCHITECTURES") = JAXOPS_CUDA_ARCHITECTURES;
  module.attr("TOOLKIT_VERSION") =
      nb::make_tuple(CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
  module.def("probe_device", ProbeDevice);
  DefinePlans(module);
}
