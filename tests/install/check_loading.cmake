# Fails if LIBRARY lacks its SONAME, or needs more than the C and C++ runtimes, or a sanitizer's.

execute_process(COMMAND ${OBJDUMP} --private-headers ${LIBRARY} OUTPUT_VARIABLE headers
                COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "NEEDED +[^\n]+" needed "${headers}")
if(NOT needed MATCHES " libc\\.so")
  message(FATAL_ERROR "cannot find the dependencies of ${LIBRARY} in:\n${headers}")
endif()

list(FILTER needed EXCLUDE REGEX
     " (lib(c|m|dl|rt|pthread|stdc\\+\\+|gcc_s|[a-z]+san)|ld-linux.*)\\.so")
if(needed)
  message(FATAL_ERROR "${LIBRARY} has ${needed}; open such libraries with dlopen instead")
endif()

if(NOT headers MATCHES "SONAME +${SONAME}\n")
  message(FATAL_ERROR "${LIBRARY} should have the SONAME ${SONAME}:\n${headers}")
endif()
