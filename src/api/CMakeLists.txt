# The whole library with its internals visible, for the command and the tests.
symmem_add_layer(symmem_core
  SOURCES collective_call.cpp collectives.cpp fault_text.cpp group.cpp group_memory.cpp
          group_state.cpp lanes.cpp pool.cpp supervisor.cpp window.cpp
  USES symmem_exec symmem_memory)
