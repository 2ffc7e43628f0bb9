add_test(NAME Install.AnOutsideProjectBuildsAndRuns
         COMMAND ${CMAKE_COMMAND}
                 -DBUILD_DIR=${PROJECT_BINARY_DIR}
                 -DSCRATCH=${CMAKE_CURRENT_BINARY_DIR}/scratch
                 -DGENERATOR=${CMAKE_GENERATOR}
                 -DCOMPILER=${CMAKE_CXX_COMPILER}
                 -DFLAGS=${CMAKE_CXX_FLAGS}
                 -DWITH_CLI=${SYMMEM_BUILD_CLI}
                 -P ${CMAKE_CURRENT_SOURCE_DIR}/install_and_use.cmake)
set_tests_properties(Install.AnOutsideProjectBuildsAndRuns PROPERTIES TIMEOUT 300)

add_test(NAME Install.TheLibraryNeedsOnlyTheRuntimesToLoad
         COMMAND ${CMAKE_COMMAND} -DOBJDUMP=${CMAKE_OBJDUMP} -DLIBRARY=$<TARGET_FILE:symmem>
                 -P ${CMAKE_CURRENT_SOURCE_DIR}/check_dependencies.cmake)
