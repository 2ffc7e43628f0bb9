symmem_add_layer(symmem_runtime
  SOURCES nvtx.cpp queued_work.cpp runtime.cpp vendor_library.cpp host/host_runtime.cpp
          cuda/cuda_runtime.cpp cuda/driver.cpp cuda/gpu.cpp
  USES symmem_support ${CMAKE_DL_LIBS})

# NVTX is only a header: the toolkit's, or that of NVIDIA's Python package nvidia-nvtx.
find_path(SYMMEM_NVTX_INCLUDE_DIR nvtx3/nvToolsExt.h
          HINTS ${SYMMEM_CUDA_TOOLKIT} ${PROJECT_SOURCE_DIR}/.tools/nvtx
          PATH_SUFFIXES include nvidia/cu13/include
          NO_SYSTEM_ENVIRONMENT_PATH NO_CMAKE_SYSTEM_PATH NO_CMAKE_FIND_ROOT_PATH)
if(SYMMEM_NVTX_INCLUDE_DIR)
  target_include_directories(symmem_runtime SYSTEM PRIVATE ${SYMMEM_NVTX_INCLUDE_DIR})
else()
  message(STATUS "Building without NVTX ranges; SYMMEM_NVTX_INCLUDE_DIR can name its headers")
endif()
