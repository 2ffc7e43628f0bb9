# Fails if a level's object offers the linker any code, which callers on a lesser CPU could be given.
# Takes NM and OBJECTS.

foreach(object IN LISTS OBJECTS)
  execute_process(COMMAND ${NM} --demangle --defined-only --extern-only ${object}
                  OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
  if(NOT symbols MATCHES "simd::k" OR symbols MATCHES " [TW] ")
    message(FATAL_ERROR "${object} must export its table and no function, but has:\n${symbols}")
  endif()
endforeach()
