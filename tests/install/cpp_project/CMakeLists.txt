cmake_minimum_required(VERSION 3.22)
project(outside LANGUAGES CXX)

find_package(symmem 999 QUIET)
if(symmem_FOUND)
  message(FATAL_ERROR "symmem ${symmem_VERSION} was taken for a later release")
endif()
# Any earlier release stands for a program that was written against it.
find_package(symmem 0.0.1 REQUIRED)

add_executable(program main.cpp)
target_link_libraries(program PRIVATE symmem::symmem)
