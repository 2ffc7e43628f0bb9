# The installed library, as projects outside this one see it.

set(scratch ${CMAKE_CURRENT_BINARY_DIR}/scratch)
set(prefix ${scratch}/prefix)
set(library ${prefix}/${CMAKE_INSTALL_LIBDIR}/libsymmem.so)

add_test(NAME Install.IntoAScratchPrefix
         COMMAND ${CMAKE_COMMAND} -DBUILD_DIR=${PROJECT_BINARY_DIR} -DSCRATCH=${scratch}
                 -P ${CMAKE_CURRENT_SOURCE_DIR}/install.cmake)
set_tests_properties(Install.IntoAScratchPrefix PROPERTIES FIXTURES_SETUP installed)

function(add_install_test name)
  add_test(NAME Install.${name} COMMAND ${ARGN})
  set_tests_properties(Install.${name} PROPERTIES
    FIXTURES_REQUIRED installed ENVIRONMENT SYMMEM_TIMEOUT=60 SKIP_RETURN_CODE 77 TIMEOUT 300)
endfunction()

add_install_test(TheLibraryIsVersionedAndNeedsOnlyTheRuntimes
  ${CMAKE_COMMAND} -DOBJDUMP=${CMAKE_OBJDUMP} -DLIBRARY=${library}
  -DSONAME=libsymmem.so.${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  -P ${CMAKE_CURRENT_SOURCE_DIR}/check_loading.cmake)
add_install_test(TheLibraryHidesItsInternals
  ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DLIBRARY=${library}
  -P ${CMAKE_CURRENT_SOURCE_DIR}/check_symbols.cmake)

if(SYMMEM_BUILD_CLI)
  add_install_test(TheCommandLoadsTheLibraryOfItsPrefix ldd ${prefix}/${CMAKE_INSTALL_BINDIR}/symmem)
  set_tests_properties(Install.TheCommandLoadsTheLibraryOfItsPrefix PROPERTIES
    PASS_REGULAR_EXPRESSION "libsymmem.so[.0-9]* => [^\n]*/scratch/prefix/")
endif()

separate_arguments(flags UNIX_COMMAND "${CMAKE_CXX_FLAGS}")
add_install_test(ACppProgramBuildsWithPkgConfigAndRuns
  ${CMAKE_CURRENT_SOURCE_DIR}/with_pkg_config.sh ${prefix}/${CMAKE_INSTALL_LIBDIR}
  ${PROJECT_VERSION} ${scratch}/pkg_config_program ${CMAKE_CXX_COMPILER} ${flags})

if(SYMMEM_BUILD_CLI AND CMAKE_CXX_FLAGS STREQUAL "")
  add_install_test(TheReadmesProgramBuildsInTheCheckout
    ${CMAKE_CURRENT_SOURCE_DIR}/follow_readme.sh ${PROJECT_BINARY_DIR} ${scratch}/readme)
endif()

# Builds the project in that folder, with further arguments for CMake, and runs its program.
function(add_outside_project name folder)
  add_install_test(${name}Builds
    ${CMAKE_CTEST_COMMAND} --build-and-test ${CMAKE_CURRENT_SOURCE_DIR}/${folder} ${scratch}/${folder}
    --build-generator ${CMAKE_GENERATOR} --build-options -DCMAKE_PREFIX_PATH=${prefix} ${ARGN})
  if(SYMMEM_BUILD_CLI)
    set(launcher ${prefix}/${CMAKE_INSTALL_BINDIR}/symmem run -n 3 --)
  endif()
  add_install_test(${name}Runs ${launcher} ${scratch}/${folder}/program)
  set_property(TEST Install.${name}Builds PROPERTY FIXTURES_SETUP ${folder})
  set_property(TEST Install.${name}Runs APPEND PROPERTY FIXTURES_REQUIRED ${folder})
endfunction()

add_outside_project(ACppProject cpp_project -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}
                    "-DCMAKE_CXX_FLAGS=${CMAKE_CXX_FLAGS}")
if(SYMMEM_NVCC)
  list(GET SYMMEM_CUDA_ARCHITECTURES 0 oldest)
  add_outside_project(ACudaProject cuda_project -DCMAKE_CUDA_COMPILER=${SYMMEM_NVCC}
                      -DCMAKE_CUDA_ARCHITECTURES=${oldest})
endif()
