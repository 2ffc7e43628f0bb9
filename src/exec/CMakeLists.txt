add_subdirectory(cpu/simd)

symmem_add_layer(symmem_exec
  SOURCES cpu/cpu_executor.cpp cpu/fiber.cpp cpu/grid.cpp cpu/thread_pool.cpp
          cuda/cuda_executor.cpp cuda/kernel_set.cpp cuda/pinned_health.cpp
          executor.cpp plan.cpp tuning_table.cpp
  USES symmem_bootstrap symmem_runtime symmem_simd symmem_program)
