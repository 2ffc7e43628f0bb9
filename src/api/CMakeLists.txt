# The whole library with its internals visible, for the tests.
symmem_add_layer(symmem_core
  SOURCES allocator.cpp bindings.cpp buffer.cpp group.cpp pool.cpp rendezvous.cpp request.cpp
          shrink.cpp window.cpp
  USES symmem_operations)
# Operations take the public classes as arguments.
target_link_libraries(symmem_operations INTERFACE symmem_core)
