if(SYMMEM_BUILD_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
  set(python Python::Interpreter)
else()
  find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)
  set(python Python3::Interpreter)
endif()
set(surface ${python} -B ${CMAKE_CURRENT_SOURCE_DIR}/surface.py)

foreach(listing cpp python torch command json gpu_json settings)
  add_test(NAME Surface.${listing} COMMAND ${surface} check ${PROJECT_BINARY_DIR} --only ${listing})
  set_tests_properties(Surface.${listing} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 300)
endforeach()
add_test(NAME Surface.TheCheckCanFail COMMAND ${python} -B -m unittest --verbose test_surface
         WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})

add_custom_target(record_surface COMMAND ${surface} record ${PROJECT_BINARY_DIR} USES_TERMINAL)
if(SYMMEM_BUILD_PYTHON)
  add_custom_command(TARGET record_surface POST_BUILD
                     COMMAND ${PROJECT_SOURCE_DIR}/scripts/write-stub.sh ${Python_EXECUTABLE}
                             ${PROJECT_BINARY_DIR} ${PROJECT_SOURCE_DIR}/python/symmem/_core.pyi)
endif()
foreach(target symmem_cli symmem_fake_nccl _core _torch_ops)
  if(TARGET ${target})
    add_dependencies(record_surface ${target})
  endif()
endforeach()
