add_subdirectory(support)
add_subdirectory(bootstrap)
add_subdirectory(runtime)
add_subdirectory(backend)
add_subdirectory(network)
add_subdirectory(memory)
add_subdirectory(exec)
add_subdirectory(group)
add_subdirectory(operations)
add_subdirectory(api)

# What users link. Public functions are defined in these layers, and pull in the others.
add_library(symmem SHARED $<TARGET_OBJECTS:symmem_core> $<TARGET_OBJECTS:symmem_operations>
                          $<TARGET_OBJECTS:symmem_backend> $<TARGET_OBJECTS:symmem_support>)
add_library(symmem::symmem ALIAS symmem)
target_link_libraries(symmem PRIVATE symmem_group PUBLIC $<BUILD_INTERFACE:Threads::Threads>)
target_include_directories(symmem INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(symmem INTERFACE cxx_std_20)
# Never unloaded: its threads and fork handler may outlive a dlclose.
target_link_options(symmem PRIVATE LINKER:--no-undefined LINKER:-z,nodelete)
set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
target_link_options(symmem PRIVATE LINKER:--version-script=${exports})
set_target_properties(symmem PROPERTIES LINK_DEPENDS ${exports})
# A wheel cannot hold links, and would hold a copy for each name.
if(NOT SKBUILD)
  # Structs such as Options grow in minor releases, so only patch releases share a SONAME.
  set_target_properties(symmem PROPERTIES
    VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
endif()
