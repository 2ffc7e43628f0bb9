symmem_add_layer(symmem_bootstrap
  SOURCES interruption.cpp meeting.cpp step_protocol.cpp store_meeting.cpp team.cpp thread_hub.cpp
          board/board.cpp board/bulletin.cpp board/directory.cpp
          fabric/far_ranks.cpp fabric/relay.cpp
          shm/control_page.cpp shm/membership.cpp shm/monitor.cpp shm/normal_exit.cpp
          shm/shm_transport.cpp
          launch/ancestry.cpp launch/exit_notice.cpp launch/launcher.cpp launch/nesting.cpp
          socket/abstract_socket.cpp socket/link.cpp socket/socket_mesh.cpp
          socket/socket_transport.cpp
  USES symmem_support)
