# The whole library with its internals visible, for the command and the tests.
symmem_add_layer(symmem_core
  SOURCES all_reduce.cpp allocator.cpp collective_call.cpp expert_exchange.cpp fault_text.cpp
          group.cpp group_memory.cpp group_state.cpp lanes.cpp local_operations.cpp messages.cpp
          multicast_trial.cpp norm.cpp operand.cpp pool.cpp routed_call.cpp routed_collectives.cpp
          split_call.cpp supervisor.cpp tiles.cpp window.cpp window_operations.cpp
          bindings.cpp buffer.cpp forming.cpp split_collectives.cpp
          diagnosis.cpp journal.cpp shrink.cpp tuning.cpp
          hosts/flows.cpp hosts/forming.cpp hosts/hosts_call.cpp hosts/operations.cpp hosts/relay.cpp
          hosts/splits.cpp hosts/voting.cpp
  USES symmem_exec symmem_memory symmem_network)
