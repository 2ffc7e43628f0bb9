symmem_add_layer(symmem_simd SOURCES dispatch.cpp USES symmem_support)

# Builds level.cpp with the given instruction-set flags, as a part of symmem_simd.
function(symmem_add_simd_level level)
  set(target symmem_simd_${level})
  string(TOUPPER ${level} upper)
  add_library(${target} OBJECT level.cpp)
  target_link_libraries(${target} PRIVATE symmem_support)
  target_compile_definitions(${target} PRIVATE SYMMEM_SIMD_${upper})
  # Optimised in every build type: see the top of level.cpp.
  target_compile_options(${target} PRIVATE -O2 -ftree-vectorize -fno-fast-math ${ARGN})
  target_sources(symmem_simd PRIVATE $<TARGET_OBJECTS:${target}>)
  set_property(TARGET symmem_simd APPEND PROPERTY SYMMEM_LEVEL_OBJECTS $<TARGET_OBJECTS:${target}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  # For the sanitizers' builds: the levels share one source, which is slow to instrument.
  if(NOT SYMMEM_NARROW_SIMD)
    symmem_add_simd_level(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mbmi2)
    symmem_add_simd_level(avx2 -mavx2 -mf16c)
    target_compile_definitions(symmem_simd PRIVATE SYMMEM_WIDE_SIMD)
  endif()
  symmem_add_simd_level(sse2)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  symmem_add_simd_level(neon)
else()
  message(FATAL_ERROR "symmem runs on x86-64 and aarch64, not on ${CMAKE_SYSTEM_PROCESSOR}")
endif()
