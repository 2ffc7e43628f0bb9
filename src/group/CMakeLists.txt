symmem_add_layer(symmem_group
  SOURCES collective_call.cpp forming.cpp group_state.cpp lanes.cpp multicast_probe.cpp operand.cpp
          suspension.cpp tuning.cpp
          failure/diagnosis.cpp failure/fault_text.cpp failure/flight_record.cpp
          failure/supervisor.cpp
          hosts/fabric_survey.cpp hosts/forming.cpp hosts/hosts.cpp hosts/hosts_call.cpp
          hosts/lookout.cpp hosts/shards.cpp
          requests/progress.cpp requests/side_streams.cpp requests/started_calls.cpp
  USES symmem_exec symmem_memory symmem_network)
