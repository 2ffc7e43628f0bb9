# Fails if LIBRARY exports anything but the public API and the few internals that others link to.

cmake_minimum_required(VERSION 3.22)

execute_process(COMMAND ${NM} --dynamic --defined-only --demangle ${LIBRARY} OUTPUT_VARIABLE table
                COMMAND_ERROR_IS_FATAL ANY)
string(REGEX REPLACE "(^|\n)[0-9a-f]+ . (typeinfo for |typeinfo name for |vtable for )?" "\\1"
       table "${table}")
string(REPLACE "[abi:cxx11]" "" table "${table}")
string(REGEX MATCHALL "[^\n]+" symbols "${table}")
if(NOT symbols MATCHES "symmem::all_reduce\\(" OR NOT "symmem::Error" IN_LIST symbols)
  message(FATAL_ERROR "cannot find the public API among the symbols of ${LIBRARY}:\n${table}")
endif()

set(for_the_headers "WindowBase|check_tile|check_window_type|reinterpret|slice")
# See src/api/bindings.hpp and src/network/engine.hpp.
set(for_python "WeakGroup|barrier_over|count_rejected_call|from_store_within|has_window|note_normal_exit"
               "(add_to|find_in|is_in)_allocator|compare_registered_pools|note_coming_exit|Batch|Engine|EngineSource")
list(JOIN for_python | for_python)
set(for_the_command "Runtime::of|describe_gpu|GroupAccess|simd::select_level"
                    "announce_end|detect_launcher|may_span_hosts|survey_launch|team_label"
                    "TuningTable|format_threshold|name_of"
                    "describe_link|GpuLinks::first_fault|offer_on_fabric"
                    "cu::ContextScope|cu::Gpu::get|nccl::(api|check)")
list(JOIN for_the_command | for_the_command)

set(internal ${symbols})
list(FILTER internal INCLUDE REGEX "^symmem::[a-z:]*detail::")
list(FILTER internal EXCLUDE REGEX
     "^symmem::detail::(${for_the_headers}|${for_python}|${for_the_command})($|[:(])")
list(FILTER symbols EXCLUDE REGEX "^symmem(::|_)")
if(internal OR symbols)
  string(JOIN "\n  " unwanted ${internal} ${symbols})
  message(FATAL_ERROR "${LIBRARY} should not export:\n  ${unwanted}")
endif()
