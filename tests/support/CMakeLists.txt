symmem_add_test(support_test SOURCES pages_test.cpp resources_test.cpp text_test.cpp wire_test.cpp
                USES symmem_support)
