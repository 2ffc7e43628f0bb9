symmem_add_layer(symmem_bootstrap
  SOURCES interruption.cpp meeting.cpp step_protocol.cpp store_meeting.cpp team.cpp thread_hub.cpp
          board/board.cpp board/board_transport.cpp board/monitor.cpp board/roll_call.cpp
          launch/launcher.cpp launch/obituary.cpp launch/pmi_job.cpp
          socket/abstract_socket.cpp socket/link.cpp socket/socket_mesh.cpp
          socket/socket_transport.cpp
  USES symmem_support)
