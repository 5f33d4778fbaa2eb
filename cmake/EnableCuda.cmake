# Selects the CUDA compiler and the architectures. Sets jaxops_builds_cuda if there is a compiler.
set(JAXOPS_CUDA AUTO CACHE STRING
  "Build the CUDA module: ON, OFF, AUTO if nvcc is found, or WHEEL with the nvcc of NVIDIA's wheels")

set(jaxops_builds_cuda ${JAXOPS_CUDA})
if(JAXOPS_CUDA STREQUAL "WHEEL")
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "from importlib import metadata
print(*(f.locate() for f in metadata.files('nvidia-cuda-nvcc') if f.name == 'nvcc'), end='')"
    OUTPUT_VARIABLE CMAKE_CUDA_COMPILER
    COMMAND_ERROR_IS_FATAL ANY)
elseif(JAXOPS_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  set(jaxops_builds_cuda ${CMAKE_CUDA_COMPILER})
endif()
if(NOT jaxops_builds_cuda)
  return()
endif()

# enable_language would fill in the compiler's default, which hides whether the user chose any.
set(requested_architectures "${CMAKE_CUDA_ARCHITECTURES}$ENV{CUDAARCHS}")
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
  message(FATAL_ERROR "The CUDA kernels need nvcc 12 or later, got ${CMAKE_CUDA_COMPILER_VERSION}. "
    "Set JAXOPS_FETCH_NVCC=1 to build with a newer one, or pass -Ccmake.define.JAXOPS_CUDA=OFF to "
    "pip to do without the kernels.")
endif()
# 13.2.86 is the compiler of CUDA 13.2 Update 2.
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8
    AND CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 13.2.86)
  message(WARNING "nvcc ${CMAKE_CUDA_COMPILER_VERSION} can miscompile nested divergent branches, "
    "which CUDA 13.2 Update 2 fixes. Set JAXOPS_FETCH_NVCC=1 to build with a fixed compiler.")
endif()

if(requested_architectures STREQUAL "")
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code
    OUTPUT_VARIABLE supported_code COMMAND_ERROR_IS_FATAL ANY)
  # A driver compiles the PTX for any later GPU that has no machine code here.
  set(architectures 90-virtual)
  foreach(architecture 75 80 90 100 120)
    if(supported_code MATCHES "sm_${architecture}\n")
      list(APPEND architectures ${architecture}-real)
    endif()
  endforeach()
  set(CMAKE_CUDA_ARCHITECTURES "${architectures}" CACHE STRING "CUDA architectures" FORCE)
endif()
