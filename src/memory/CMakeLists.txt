symmem_add_layer(symmem_memory
  SOURCES address_map.cpp block_cache.cpp device_write.cpp ledger.cpp pad_arena.cpp pool_state.cpp
          registrar.cpp symmetric_space.cpp
  USES symmem_backend)
