symmem_add_layer(symmem_bootstrap
  SOURCES abstract_socket.cpp board.cpp board_transport.cpp interruption.cpp launcher.cpp link.cpp
          meeting.cpp monitor.cpp obituary.cpp pmi_job.cpp roll_call.cpp socket_mesh.cpp
          socket_transport.cpp step_protocol.cpp store_meeting.cpp team.cpp thread_hub.cpp
  USES symmem_support)
