symmem_add_test(symmem_endurance_tests SOURCES kill_test.cpp main.cpp soak_test.cpp
                USES symmem_test_fixture)
