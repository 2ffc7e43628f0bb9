# Installs BUILD_DIR under SCRATCH, then builds and runs the project in consumer/ against it.

function(run)
  execute_process(COMMAND ${ARGN} COMMAND_ECHO STDOUT COMMAND_ERROR_IS_FATAL ANY)
endfunction()

file(REMOVE_RECURSE ${SCRATCH})
unset(ENV{DESTDIR})
run(${CMAKE_COMMAND} --install ${BUILD_DIR} --prefix ${SCRATCH}/installed)
# Packagers move the tree, so nothing in it may remember where it was installed.
set(prefix ${SCRATCH}/moved)
file(RENAME ${SCRATCH}/installed ${prefix})

run(${CMAKE_COMMAND} -G ${GENERATOR} -S ${CMAKE_CURRENT_LIST_DIR}/consumer -B ${SCRATCH}/build
    -DCMAKE_CXX_COMPILER=${COMPILER} -DCMAKE_CXX_FLAGS=${FLAGS} -DCMAKE_PREFIX_PATH=${prefix})
run(${CMAKE_COMMAND} --build ${SCRATCH}/build)

run(${SCRATCH}/build/consumer)
if(WITH_CLI)
  run(${prefix}/bin/symmem run -n 3 -- ${SCRATCH}/build/consumer)
endif()
