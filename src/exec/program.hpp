#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "protocol/call.hpp"

// The protocols, compiled for each machine. operations/program.cpp defines them.
namespace symmem::detail {

class CpuMachine;

/// Which kernels a protocol has on a GPU. See protocol/protocol.hpp.
enum class KernelVariants : std::uint8_t { reducing, floating, moving };

struct Protocol {
  std::string_view name;
  /// Counts through all modules.
  std::size_t index;
  bool (*run_on_cpu)(const CpuMachine& machine, const Call& call, const Remote& remote);
  int threads;
  KernelVariants variants;
};

/// One family's protocols.
struct Module {
  /// Their kernels, as the GPU's driver loads them; null in a build without its compiler.
  const void* image;
  std::span<const Protocol* const> protocols;
};

/// The first also has the kernels that run no protocol.
std::span<const Module> all_modules() noexcept;

}  // namespace symmem::detail
