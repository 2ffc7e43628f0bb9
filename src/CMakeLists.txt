add_subdirectory(support)
add_subdirectory(bootstrap)
add_subdirectory(exec/cpu/simd)
