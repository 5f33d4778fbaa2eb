cmake_minimum_required(VERSION 3.26...3.31)
project(jaxops LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

option(JAXOPS_WERROR "Treat compiler warnings as errors" OFF)

add_library(jaxops_options INTERFACE)
target_include_directories(jaxops_options INTERFACE ${PROJECT_SOURCE_DIR})
target_compile_options(jaxops_options INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;$<$<BOOL:${JAXOPS_WERROR}>:-Werror>>")

add_subdirectory(xla_ffi/cpu)

find_package(Python 3.15 REQUIRED
  COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import jaxlib; print(jaxlib.__path__[0], end='')"
  OUTPUT_VARIABLE jaxlib_dir
  COMMAND_ERROR_IS_FATAL ANY)
# pip installs jaxlib in a new directory for each build. With a copy, unchanged headers keep their
# path and timestamp, so a build directory can be reused.
file(GLOB ffi_headers RELATIVE ${jaxlib_dir} ${jaxlib_dir}/include/xla/ffi/api/*.h)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/include/xla/ffi/api)
foreach(header ${ffi_headers})
  file(COPY_FILE ${jaxlib_dir}/${header} ${PROJECT_BINARY_DIR}/${header} ONLY_IF_DIFFERENT)
endforeach()

add_library(jaxops_common STATIC
  xla_ffi/common/decode.cc
  xla_ffi/common/decode_messages.cc
  xla_ffi/common/decode_attention.cc
  xla_ffi/common/decoder.cc
  xla_ffi/common/index_check.cc
  xla_ffi/common/launch_log.cc)
target_include_directories(jaxops_common SYSTEM PUBLIC ${PROJECT_BINARY_DIR}/include)
target_link_libraries(jaxops_common PUBLIC jaxops_options)

# Top-level modules, so that they are still found when a checkout shadows the installed package.
function(jaxops_add_backend name)
  add_library(jaxops_${name}_handlers STATIC xla_ffi/${name}/handlers.cc)
  target_link_libraries(jaxops_${name}_handlers PUBLIC jaxops_common ${ARGN})
  nanobind_add_module(_jaxops_${name} STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS
    xla_ffi/${name}/module.cc)
  target_link_libraries(_jaxops_${name} PRIVATE jaxops_${name}_handlers)
  install(TARGETS _jaxops_${name} LIBRARY DESTINATION .)
endfunction()

jaxops_add_backend(cpu jaxops_kernels)
target_sources(jaxops_cpu_handlers PRIVATE
  xla_ffi/collective/handlers.cc xla_ffi/collective/plan.cc xla_ffi/cpu/algebra_handlers.cc)
target_sources(_jaxops_cpu PRIVATE xla_ffi/cpu/host_arrays.cc)
target_sources(jaxops_cpu_handlers PRIVATE xla_ffi/cpu/message_handlers.cc)

include(cmake/EnableCuda.cmake)
if(jaxops_builds_cuda)
  add_subdirectory(xla_ffi/cuda)
  jaxops_add_backend(cuda jaxops_cuda_kernels)
endif()
