# The kernels depend on neither XLA nor Python, so builds for two Pythons can share their objects.
file(GLOB sources CONFIGURE_DEPENDS drivers/*.cc plan/*.cc runtime/*.cc)
add_library(jaxops_kernels STATIC ${sources})
target_link_libraries(jaxops_kernels PUBLIC jaxops_options)

# -O3 would copy its loops for each run-time flag, which adds to the build time.
set_source_files_properties(simd/messages.cc PROPERTIES COMPILE_OPTIONS "$<$<CONFIG:Release>:-O2>")

# Adds a build of simd/kernels.cc. runtime/isa.cc lists the same names and selects one at run time.
function(jaxops_add_isa name)
  add_library(jaxops_${name} OBJECT simd/attention.cc simd/kernels.cc)
  target_link_libraries(jaxops_${name} PRIVATE jaxops_options)
  target_sources(jaxops_${name} PRIVATE simd/messages.cc)
  target_compile_definitions(jaxops_${name} PRIVATE JAXOPS_ISA=${name})
  target_compile_options(jaxops_${name} PRIVATE -ffp-contract=fast ${ARGN})
  target_sources(jaxops_kernels PRIVATE $<TARGET_OBJECTS:jaxops_${name}>)
endfunction()

jaxops_add_isa(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  set(avx2_flags -mavx2 -mfma -mprfchw -mf16c)
  jaxops_add_isa(avx2 ${avx2_flags})
  jaxops_add_isa(avx512 ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()
