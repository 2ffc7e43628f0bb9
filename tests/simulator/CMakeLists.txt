# The simulator takes the place of GCC's ThreadSanitizer library, and switches stacks by itself.
get_directory_property(options COMPILE_OPTIONS)
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU" OR "${CMAKE_CXX_FLAGS};${options}" MATCHES "-fsanitize")
  message(STATUS "Skipping the simulator, which needs GCC and no sanitizer")
  return()
endif()

file(GLOB families CONFIGURE_DEPENDS families/*.cpp)
add_library(simulator_engine OBJECT
  ${families} job.cpp machine.cpp main.cpp memory.cpp scheduler.cpp script.cpp)
target_include_directories(simulator_engine PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(simulator_engine PUBLIC symmem_exec)
# A fortified longjmp refuses to go to another stack.
target_compile_options(simulator_engine PRIVATE -O2 -ftree-vectorize -U_FORTIFY_SOURCE)

function(add_simulator name)
  add_executable(${name} ${ARGN} kernels.cpp)
  target_link_libraries(${name} PRIVATE simulator_engine)
  target_compile_options(${name} PRIVATE -O1 -fno-access-control -fsanitize=thread
                                         --param=tsan-instrument-func-entry-exit=0)
endfunction()

add_simulator(simulator)
add_test(NAME Simulator.SchedulesPass COMMAND simulator 0 5000)

# The same on a copy of the protocols, with every fault in it behind a switch.
find_package(Python3 3.10 COMPONENTS Interpreter)
if(NOT Python3_FOUND)
  message(STATUS "Skipping the planted faults, which need Python")
  return()
endif()
set(script ${CMAKE_CURRENT_SOURCE_DIR}/planted_faults.py)
set(copy ${CMAKE_CURRENT_BINARY_DIR}/planted)
file(GLOB originals CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/protocol/*.hpp
                                      ${PROJECT_SOURCE_DIR}/src/operations/*/*.hpp
                                      ${PROJECT_SOURCE_DIR}/include/symmem/device/*.hpp)
add_custom_command(OUTPUT ${copy}/protocol/session.hpp
                   COMMAND Python3::Interpreter ${script} plant ${copy}
                   DEPENDS ${script} ${originals})
add_simulator(simulator_planted ${copy}/protocol/session.hpp)
target_include_directories(simulator_planted BEFORE PRIVATE ${copy})
set_source_files_properties(kernels.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
set_target_properties(simulator_planted PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
add_test(NAME Simulator.CatchesEveryPlantedFault
         COMMAND Python3::Interpreter ${script} hunt $<TARGET_FILE:simulator_planted>)
set_tests_properties(Simulator.SchedulesPass Simulator.CatchesEveryPlantedFault
                     PROPERTIES TIMEOUT 600)
