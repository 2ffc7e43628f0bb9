symmem_add_layer(symmem_reference SOURCES reference.cpp)
target_include_directories(symmem_reference PUBLIC ${PROJECT_SOURCE_DIR})
# Every check waits for these loops, so they are optimised in debug builds too.
target_compile_options(symmem_reference PRIVATE -O3)

symmem_add_layer(symmem_selftest
  SOURCES all_reduce_runner.cpp conformance.cpp guarded.cpp routed_cases.cpp case_data.cpp case_runner.cpp
          rank_context.cpp
          sections/all_reduce.cpp sections/experts.cpp sections/graphs.cpp sections/messages.cpp
          sections/norm.cpp sections/one_sided.cpp sections/routed.cpp sections/splits.cpp
          sections/tiles.cpp sections/windows.cpp
  USES symmem_reference symmem_core)
