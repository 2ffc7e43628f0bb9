# Read by find_package(symmem); defines symmem::symmem.

include(CMakeFindDependencyMacro)
find_dependency(Threads)

include("${CMAKE_CURRENT_LIST_DIR}/symmem-targets.cmake")
