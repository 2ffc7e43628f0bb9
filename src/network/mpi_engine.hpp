#pragma once

#include <memory>

#include "bootstrap/launch/launcher.hpp"
#include "network/directory.hpp"
#include "network/engine.hpp"

// Open MPI, or an MPI with MPICH's binary interface, found at run time.
namespace symmem::detail::mpi {

/// Whether an MPI could start under that launcher.
bool suits(const Launch& launch);

/// The process's one engine, over all ranks of the job. The first call is collective among them,
/// and starts MPI unless the program has.
std::shared_ptr<Engine> engine(const Launch& launch, Duration timeout);

/// The same for the job's board.
std::shared_ptr<Board> board(const Launch& launch, Duration timeout);

}  // namespace symmem::detail::mpi
