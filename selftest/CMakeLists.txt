symmem_add_layer(symmem_reference SOURCES reference.cpp)
target_include_directories(symmem_reference PUBLIC ${PROJECT_SOURCE_DIR})
# Every check waits for these loops, so they are optimised in debug builds too.
target_compile_options(symmem_reference PRIVATE -O3)

symmem_add_layer(symmem_selftest
  SOURCES all_reduce_rig.cpp all_reduce_section.cpp conformance.cpp expert_section.cpp
          graph_section.cpp guarded.cpp message_section.cpp norm_section.cpp one_sided_section.cpp
          routed_cases.cpp routed_section.cpp scene.cpp split_section.cpp stage.cpp tile_section.cpp
          window_sections.cpp workbench.cpp
  USES symmem_reference symmem_core)
