symmem_add_test(support_test SOURCES text_test.cpp wire_test.cpp USES symmem_support)
