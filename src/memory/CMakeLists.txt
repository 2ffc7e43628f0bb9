symmem_add_layer(symmem_memory
  SOURCES address_map.cpp free_list.cpp pad_arena.cpp pool_state.cpp
          registered_pools.cpp residence.cpp symmetric_space.cpp window_cache.cpp
  USES symmem_backend)
