#pragma once

#include <cstddef>

#include <symmem/types.hpp>

#include "exec/executor.hpp"

// How a call is run. Every input is in the call's signature or the same on all ranks, so ranks
// that agree on the call agree on the plan.
namespace symmem::detail {

struct Workload {
  std::size_t bytes;
  bool symmetric_input;
  bool symmetric_output;
  bool in_place;
};

struct Plan {
  Algorithm algorithm;
  int blocks;
  std::size_t piece_bytes;
};

/// Throws invalid_argument if the options force an algorithm that cannot do the work.
Plan plan_all_reduce(const Geometry& geometry, const Workload& work, const Options& options);

}  // namespace symmem::detail
