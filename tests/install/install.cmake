# Installs BUILD_DIR into SCRATCH/prefix.

file(REMOVE_RECURSE ${SCRATCH})
unset(ENV{DESTDIR})
execute_process(COMMAND ${CMAKE_COMMAND} --install ${BUILD_DIR} --prefix ${SCRATCH}/installed
                COMMAND_ERROR_IS_FATAL ANY)
# Packagers move the tree, so nothing in it may remember where it was installed.
file(RENAME ${SCRATCH}/installed ${SCRATCH}/prefix)
