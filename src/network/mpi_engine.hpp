#pragma once

#include <memory>

#include "bootstrap/board/board.hpp"
#include "bootstrap/launch/launcher.hpp"
#include "network/engine.hpp"

// Open MPI, or an MPI with MPICH's binary interface, found at run time.
namespace symmem::detail::mpi {

/// Whether an MPI could start under that launcher.
bool suits(const Launch& launch);

/// The process's one of each, over all ranks of the job.
struct Job {
  std::shared_ptr<Engine> engine;
  std::shared_ptr<Board> board;
};

/// The first call is collective, and starts MPI unless the program has.
Job join(const Launch& launch, Duration timeout);

}  // namespace symmem::detail::mpi
