# The whole library with its internals visible, for the command and the tests.
symmem_add_layer(symmem_core
  SOURCES all_reduce.cpp bindings.cpp collective_call.cpp expert_exchange.cpp local_operations.cpp
          messages.cpp norm.cpp operand.cpp routed_call.cpp routed_collectives.cpp split_call.cpp
          split_collectives.cpp tiles.cpp
          failure/diagnosis.cpp failure/fault_text.cpp failure/journal.cpp failure/supervisor.cpp
          group/forming.cpp group/group.cpp group/group_state.cpp group/lanes.cpp
          group/multicast_trial.cpp group/shrink.cpp group/tuning.cpp
          hosts/flows.cpp hosts/forming.cpp hosts/hosts_call.cpp hosts/operations.cpp
          hosts/relay.cpp hosts/splits.cpp hosts/voting.cpp
          memory/allocator.cpp memory/buffer.cpp memory/pool.cpp memory/rendezvous.cpp
          memory/window.cpp memory/window_operations.cpp
  USES symmem_exec symmem_memory symmem_network)
