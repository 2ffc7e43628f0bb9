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
target_link_libraries(symmem_cli_ranks PUBLIC symmem_selftest)
target_compile_options(symmem_cli_ranks PRIVATE -O0)

# What a benchmark runs, checks and prints, which is the same for a peer's program.
add_library(symmem_cli_workloads STATIC
  json_output.cpp bench/flags.cpp bench/operations.cpp bench/printer.cpp bench/workload.cpp)
target_link_libraries(symmem_cli_workloads
  PUBLIC symmem_cli_ranks
  PRIVATE nlohmann_json::nlohmann_json)
target_compile_options(symmem_cli_workloads PRIVATE -O0)
add_subdirectory(${PROJECT_SOURCE_DIR}/bench programs)

# Objects, so that the tests can link the same command against a faulty all-reduce.
add_library(symmem_cli_objects OBJECT
  check.cpp command_line.cpp info.cpp main.cpp bench/benchmark.cpp bench/command.cpp
  tune/command.cpp tune/crossovers.cpp tune/race.cpp tune/table_file.cpp)
target_link_libraries(symmem_cli_objects
  PUBLIC symmem_cli_workloads
  PRIVATE CLI11::CLI11)
# Only these are in a timed loop. Optimising the rest would double their build time for nothing.
target_compile_options(symmem_cli_objects PRIVATE -O0)
set_source_files_properties(bench/benchmark.cpp bench/operations.cpp tune/race.cpp
                            PROPERTIES COMPILE_OPTIONS -O3)

add_executable(symmem_cli)
target_link_libraries(symmem_cli PRIVATE symmem_cli_objects)
set_target_properties(symmem_cli PROPERTIES OUTPUT_NAME symmem)
