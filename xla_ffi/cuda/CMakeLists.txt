file(GLOB kernel_sources CONFIGURE_DEPENDS *.cu)
add_library(jaxops_cuda_kernels STATIC ${kernel_sources} plan.cc stages.cc)
set_target_properties(jaxops_cuda_kernels PROPERTIES
  CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
target_link_libraries(jaxops_cuda_kernels PUBLIC jaxops_common)
target_include_directories(jaxops_cuda_kernels SYSTEM PUBLIC
  ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
target_compile_definitions(jaxops_cuda_kernels INTERFACE
  "JAXOPS_CUDA_ARCHITECTURES=\"${architectures}\"")
# A spilled register is a warning, and so fails the build in CI.
target_compile_options(jaxops_cuda_kernels PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--threads=0;-Xfatbin=-compress-all;\
-Xptxas=-warn-spills;$<$<BOOL:${JAXOPS_WERROR}>:-Werror=all-warnings>>")
