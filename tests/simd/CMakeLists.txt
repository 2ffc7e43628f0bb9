symmem_add_test(simd_test
  SOURCES dispatch_test.cpp layout_test.cpp numbers_test.cpp reducer.cpp rows_test.cpp
  USES symmem_simd symmem_reference)

get_target_property(level_objects symmem_simd SYMMEM_LEVEL_OBJECTS)
add_test(NAME Simd.LevelsExportNoCode
         COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} "-DOBJECTS=${level_objects}"
                 -P ${CMAKE_CURRENT_SOURCE_DIR}/check_symbols.cmake)
