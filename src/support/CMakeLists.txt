symmem_add_layer(symmem_support
  SOURCES environment.cpp fork.cpp log.cpp names.cpp pages.cpp quantities.cpp resources.cpp system.cpp)
