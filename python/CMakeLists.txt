find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_STRIP_TRAILING_WHITESPACE OUTPUT_VARIABLE nanobind_ROOT)
find_package(nanobind CONFIG REQUIRED)
# DLPack's makers publish its header in this Python package. Importing that would import torch.
execute_process(COMMAND ${Python_EXECUTABLE} -c
                "import importlib.util as it; print(*it.find_spec('tvm_ffi').submodule_search_locations)"
                OUTPUT_STRIP_TRAILING_WHITESPACE OUTPUT_VARIABLE tvm_ffi)
find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h HINTS ${tvm_ffi}/include REQUIRED)

# The package as it is installed, so that PYTHONPATH=build/python can import it.
set(package ${CMAKE_CURRENT_BINARY_DIR}/symmem)
file(MAKE_DIRECTORY ${package})
file(GLOB sources CONFIGURE_DEPENDS symmem/*.py symmem/*.pyi symmem/py.typed symmem/torch
     symmem/triton)
foreach(path IN LISTS sources ITEMS ${PROJECT_SOURCE_DIR}/include ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}
                                    ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
  cmake_path(GET path FILENAME name)
  file(CREATE_LINK ${path} ${package}/${name} SYMBOLIC)
endforeach()
file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/symmem_engines
     ${CMAKE_CURRENT_BINARY_DIR}/symmem_engines SYMBOLIC)

function(symmem_add_extension name)
  nanobind_add_module(${name} STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN symmem ${ARGN})
  target_include_directories(${name} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_include_directories(${name} SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR})
  target_link_libraries(${name} PRIVATE symmem symmem_support)
  target_compile_options(${name} PRIVATE -O2)
  set_target_properties(${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package}
                                           INSTALL_RPATH $ORIGIN/lib)
  if(SKBUILD)
    install(TARGETS ${name} LIBRARY DESTINATION .)
  endif()
endfunction()

# nanobind's own sources cannot be joined, nor held to our warnings.
set(unity ${CMAKE_UNITY_BUILD})
set(CMAKE_UNITY_BUILD OFF)
symmem_add_extension(_core
  native/arguments.cpp native/call.cpp native/collectives.cpp native/elements.cpp native/group.cpp
  native/exchange.cpp native/mem_pool.cpp native/memory.cpp native/model_operations.cpp native/module.cpp
  native/network.cpp native/request.cpp native/staging.cpp native/window.cpp)
symmem_add_extension(_torch_ops torch_ops/abi.cpp torch_ops/kernels.cpp torch_ops/module.cpp)
set_target_properties(_core _torch_ops PROPERTIES UNITY_BUILD "${unity}")
# The conformance suite, for the tests of groups that only Python can form.
if(SYMMEM_BUILD_TESTS AND NOT SKBUILD)
  symmem_add_extension(_conformance ${PROJECT_SOURCE_DIR}/tests/python/conformance.cpp)
  target_link_libraries(_conformance PRIVATE symmem_selftest symmem)
endif()
foreach(library nanobind-static nanobind-static-abi3)
  if(TARGET ${library})
    target_compile_options(${library} PRIVATE -w -O2)
    set_target_properties(${library} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  endif()
endforeach()
