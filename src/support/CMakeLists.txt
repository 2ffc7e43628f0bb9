symmem_add_layer(symmem_support SOURCES environment.cpp names.cpp quantities.cpp)
