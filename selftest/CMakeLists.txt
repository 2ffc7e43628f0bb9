symmem_add_layer(symmem_reference SOURCES reference.cpp)
target_include_directories(symmem_reference PUBLIC ${PROJECT_SOURCE_DIR})
# Every check waits for these loops, so they are optimised in debug builds too.
target_compile_options(symmem_reference PRIVATE -O3)

# Whoever links it chooses the library to test: libsymmem.so, or symmem_core for its internals.
symmem_add_layer(symmem_selftest
  SOURCES case_data.cpp case_runner.cpp conformance.cpp rank_context.cpp ${SYMMEM_SELFTEST_SOURCES}
  USES symmem_reference symmem_support)
