cmake_minimum_required(VERSION 3.22)
project(outside LANGUAGES CUDA)

find_package(symmem REQUIRED)

add_executable(program main.cu)
target_link_libraries(program PRIVATE symmem::symmem)
