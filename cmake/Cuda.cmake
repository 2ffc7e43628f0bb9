# Finds nvcc, as SYMMEM_NVCC. The kernels become a fatbin, so nothing links against CUDA and CMake's
# CUDA language is not needed.

set(SYMMEM_CUDA AUTO CACHE STRING "Build the GPU kernels: AUTO (if nvcc is found), ON or OFF")
set_property(CACHE SYMMEM_CUDA PROPERTY STRINGS AUTO ON OFF)
set(SYMMEM_CUDA_ARCHITECTURES "80;90;100;120" CACHE STRING
    "GPU architectures to build for, where nvcc can; newer GPUs use the last one's PTX")

# Older ones lack multimem sums in float32. scripts/check-oldest-nvcc.sh reads this line.
set(oldest_nvcc 12.2)

set(SYMMEM_NVCC "")
string(TOUPPER "${SYMMEM_CUDA}" cuda_mode)
if(cuda_mode)
  if(NOT "$ENV{CUDACXX}" STREQUAL "")
    find_program(found_nvcc $ENV{CUDACXX} NO_CACHE REQUIRED)
  elseif(NOT CMAKE_CROSSCOMPILING)
    find_program(found_nvcc nvcc NO_CACHE NO_DEFAULT_PATH PATHS ENV PATH)
  endif()
  if(found_nvcc)
    execute_process(COMMAND ${found_nvcc} --version OUTPUT_VARIABLE nvcc_banner)
    string(REGEX MATCH "release ([0-9.]+)" nvcc_banner "${nvcc_banner}")
    if(CMAKE_MATCH_1 VERSION_GREATER_EQUAL oldest_nvcc)
      set(SYMMEM_NVCC ${found_nvcc})
    else()
      message(WARNING "${found_nvcc} is nvcc ${CMAKE_MATCH_1}, which cannot compile the GPU kernels; "
                      "put ${oldest_nvcc} or newer on PATH, or name it in CUDACXX")
    endif()
  endif()
  if(NOT SYMMEM_NVCC AND NOT cuda_mode STREQUAL "AUTO")
    message(FATAL_ERROR "SYMMEM_CUDA is on, but nvcc ${oldest_nvcc} or newer is neither on PATH nor "
                        "in CUDACXX")
  endif()
endif()

if(NOT SYMMEM_NVCC)
  message(STATUS "Building without GPU kernels")
  return()
endif()

file(REAL_PATH ${SYMMEM_NVCC} real_nvcc)
get_filename_component(SYMMEM_CUDA_TOOLKIT ${real_nvcc}/../.. ABSOLUTE)

execute_process(COMMAND ${SYMMEM_NVCC} --list-gpu-code OUTPUT_VARIABLE known_architectures)
set(SYMMEM_NVCC_ARCHITECTURE_FLAGS "")
foreach(architecture IN LISTS SYMMEM_CUDA_ARCHITECTURES)
  if(known_architectures MATCHES "sm_${architecture}\n")
    # The kernels use nothing newer than sm_90, so later GPUs share its PTX, which saves a pass.
    set(newest ${architecture})
    if(architecture GREATER 90)
      set(newest 90)
    endif()
    list(APPEND SYMMEM_NVCC_ARCHITECTURE_FLAGS -gencode=arch=compute_${newest},code=sm_${architecture})
  endif()
endforeach()
if(NOT SYMMEM_NVCC_ARCHITECTURE_FLAGS)
  message(FATAL_ERROR "nvcc knows none of SYMMEM_CUDA_ARCHITECTURES (${SYMMEM_CUDA_ARCHITECTURES}); "
                      "see nvcc --list-gpu-code")
endif()
list(APPEND SYMMEM_NVCC_ARCHITECTURE_FLAGS -gencode=arch=compute_${newest},code=compute_${newest})

# Runs nvcc on one source; further arguments say what to make of it. SYMMEM_NVCC_FLAGS is for CI.
function(symmem_compile_cuda output source)
  if(SYMMEM_WARNINGS_AS_ERRORS)
    set(strictness -Werror all-warnings)
  endif()
  cmake_path(GET output FILENAME name)
  add_custom_command(
    OUTPUT ${output}
    COMMAND ${SYMMEM_NVCC} -std=c++20 -O3 --fmad=false ${strictness} ${SYMMEM_NVCC_FLAGS} ${ARGN}
            -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src
            -MD -MF ${output}.d -o ${output} ${source}
    DEPENDS ${source}
    DEPFILE ${output}.d
    COMMENT "Compiling ${name} with nvcc"
    VERBATIM)
endfunction()
