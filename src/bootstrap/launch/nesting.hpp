#pragma once

#include <cstdint>
#include <vector>

#include "bootstrap/launch/launcher.hpp"

// Launchers nest, and variables are inherited, so a process may find those of several.
namespace symmem::detail {

/// What one launcher's variables say about this process.
struct Claim {
  enum class Source : std::uint8_t {
    symmem,    ///< `symmem run`, or anyone who means symmem.
    torchrun,  ///< torchrun itself.
    script,    ///< torchrun's names without its marks: a wrapper, an image or enroot's hook.
    mpi,
    slurm,
  };

  Source source;
  const char* rank_name;
  /// Null if the launcher gives none.
  const char* size_name;
  /// Tells this launcher's job from another of the same shape. May be null.
  const char* job_name;
  /// Throws if the variables are malformed or incomplete.
  Launch (*read)();
};

/// The innermost of the claims, of which there is at least one. Throws if that cannot be known.
Launch choose_innermost(const std::vector<Claim>& claims);

}  // namespace symmem::detail
