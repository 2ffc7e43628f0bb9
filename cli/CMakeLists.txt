# pip cannot install these two, so on Debian and Ubuntu a wheel's build unpacks those that are missing.
if(SKBUILD)
  find_package(CLI11 2.1 QUIET)
  find_package(nlohmann_json 3.9 QUIET)
  if(NOT CLI11_FOUND OR NOT nlohmann_json_FOUND)
    execute_process(COMMAND ${PROJECT_SOURCE_DIR}/scripts/unpack-packages.sh libcli11-dev
                            nlohmann-json3-dev)
    list(APPEND CMAKE_PREFIX_PATH ${PROJECT_SOURCE_DIR}/.tools/root/usr)
  endif()
endif()
find_package(CLI11 2.1 REQUIRED)
find_package(nlohmann_json 3.9 REQUIRED)

# Starting ranks and timing them, which the programs of bench/ need too.
add_library(symmem_cli_ranks STATIC
  ranks.cpp settings.cpp bench/graph_timer.cpp run/job.cpp run/process_tree.cpp run/signal_queue.cpp)
target_link_libraries(symmem_cli_ranks PUBLIC symmem_selftest symmem)
target_compile_options(symmem_cli_ranks PRIVATE -O0)
# A program's own copy of a helper must not take the place of the library's.
target_link_options(symmem_cli_ranks INTERFACE
                    LINKER:--exclude-libs,libsymmem_support.a:libsymmem_runtime.a)

# Objects, since a weak reference takes nothing from an archive.
add_library(symmem_cli_operations OBJECT ${SYMMEM_BENCHMARK_SOURCES})
target_link_libraries(symmem_cli_operations PRIVATE symmem_cli_ranks)

# What a benchmark runs, checks and prints, which is the same for a peer's program.
add_library(symmem_cli_workloads STATIC
  json_output.cpp bench/flags.cpp bench/nccl.cpp bench/operations.cpp bench/printer.cpp
  bench/shard_workload.cpp)
target_link_libraries(symmem_cli_workloads
  PUBLIC symmem_cli_ranks
  PRIVATE nlohmann_json::nlohmann_json)
target_sources(symmem_cli_workloads INTERFACE $<TARGET_OBJECTS:symmem_cli_operations>)
target_compile_options(symmem_cli_workloads PRIVATE -O0)
add_subdirectory(${PROJECT_SOURCE_DIR}/bench programs)

add_executable(symmem_cli
  check.cpp command_line.cpp info.cpp main.cpp output_file.cpp
  bench/benchmark.cpp bench/command.cpp bench/late_timer.cpp
  report/command.cpp report/findings.cpp report/measuring.cpp report/part.cpp
  tune/algorithm_timer.cpp tune/command.cpp tune/crossovers.cpp tune/table_file.cpp)
target_link_libraries(symmem_cli PRIVATE symmem_cli_workloads CLI11::CLI11 nlohmann_json::nlohmann_json)
set_target_properties(symmem_cli PROPERTIES OUTPUT_NAME symmem)
# Only these are in a timed loop. Optimising the rest would double their build time for nothing.
target_compile_options(symmem_cli PRIVATE -O0)
set_source_files_properties(bench/benchmark.cpp bench/late_timer.cpp tune/algorithm_timer.cpp
                            PROPERTIES COMPILE_OPTIONS -O3)
