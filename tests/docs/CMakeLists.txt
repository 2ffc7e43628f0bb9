# The manual's C++ blocks and the examples, as ranks under `symmem run`. All check their own results.

function(symmem_add_job name ranks program)
  cmake_parse_arguments(ARG "ON_GPU" "" "" ${ARGN})
  if(ARG_ON_GPU)
    set(guard ${CMAKE_CURRENT_SOURCE_DIR}/with_gpu.sh)
  endif()
  add_test(NAME ${name} COMMAND ${guard} $<TARGET_FILE:symmem_cli> run -n ${ranks} --
                                ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/${program} ${ARG_UNPARSED_ARGUMENTS})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT SYMMEM_TIMEOUT=60 SKIP_RETURN_CODE 77 TIMEOUT 300)
endfunction()

file(GLOB pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/*.md ${PROJECT_SOURCE_DIR}/docs/*/*.md)
add_test(NAME Manual.links COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/check_links.py ${pages})

# Its blocks are parts of the examples.
list(FILTER pages EXCLUDE REGEX "/tutorial.md$")
set(joiner ${CMAKE_CURRENT_SOURCE_DIR}/join_snippets.py)
add_custom_command(OUTPUT snippets.cpp COMMAND Python3::Interpreter ${joiner} snippets.cpp ${pages}
                   DEPENDS ${joiner} ${pages} VERBATIM)
add_executable(symmem_snippets snippets.cpp)
target_link_libraries(symmem_snippets PRIVATE symmem::symmem)
target_compile_options(symmem_snippets PRIVATE -O0 -Wno-unknown-pragmas)
# The linters do not build, so they would not find the source.
set_target_properties(symmem_snippets PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
symmem_add_job(Manual.snippets 3 symmem_snippets)

if(NOT SYMMEM_BUILD_EXAMPLES)
  return()
endif()

function(symmem_follow_tutorial kind)
  add_test(NAME Manual.tutorial/${kind} COMMAND Python3::Interpreter
           ${CMAKE_CURRENT_SOURCE_DIR}/follow_tutorial.py ${PROJECT_BINARY_DIR} ${kind})
  set_tests_properties(Manual.tutorial/${kind} PROPERTIES
    ENVIRONMENT SYMMEM_TIMEOUT=60 SKIP_RETURN_CODE 77 TIMEOUT 300 ${ARGN})
endfunction()
symmem_follow_tutorial(cpu)
if(SYMMEM_NVCC)
  # Without a GPU it compiles the kernel, and then reports a skip.
  cmake_path(GET SYMMEM_NVCC PARENT_PATH nvcc_folder)
  symmem_follow_tutorial(gpu ENVIRONMENT_MODIFICATION PATH=path_list_prepend:${nvcc_folder})
endif()

foreach(name first ring own_all_reduce packet_all_reduce jacobi)
  symmem_add_job(Example.${name}/1 1 example_${name})
  symmem_add_job(Example.${name}/3 3 example_${name})
endforeach()
if(TARGET example_openmp)
  symmem_add_job(Example.openmp/1 1 example_openmp)
  symmem_add_job(Example.openmp/3 3 example_openmp)
endif()
# It starts its own ranks.
add_test(NAME Example.recovery COMMAND example_recovery)
set_tests_properties(Example.recovery PROPERTIES ENVIRONMENT SYMMEM_TIMEOUT=60 TIMEOUT 300)
if(SYMMEM_NVCC)
  symmem_add_job(Example.ring/gpu 3 example_ring cuda ON_GPU)
  symmem_add_job(Example.own_all_reduce/gpu 3 example_own_all_reduce_cuda ON_GPU)
  symmem_add_job(Example.packet_all_reduce/gpu 3 example_packet_all_reduce_cuda ON_GPU)
  symmem_add_job(Example.jacobi/gpu 3 example_jacobi_cuda ON_GPU)
endif()
