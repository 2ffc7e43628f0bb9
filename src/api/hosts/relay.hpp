#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "api/hosts/hosts_call.hpp"
#include "api/hosts/rows.hpp"

namespace symmem::detail {

/// A hierarchical collective, as blocks that each have an owner. A block crosses the network once
/// for each other host, between the owner and its agent there.
struct Relay {
  struct Block {
    int owner;
    std::size_t count;
    /// This rank's contribution: every rank's with an operator, and else the owner's.
    Rows input;
    /// Where the result goes, on the ranks that get it and want it.
    Rows output;
  };

  /// With different owners.
  std::vector<Block> blocks;
  DataType input_type;
  /// The input's, or float32 to keep a sum of 16-bit floats unrounded.
  DataType output_type;
  /// Reduces by rank within each host, and then by host on the owner.
  std::optional<ReduceOp> op;
  /// Whether all ranks get the results, or the owners alone.
  bool spreads;
};

/// Collective.
void run_relay(HostsCall& call, const Relay& relay);

/// Collective. A relay in which each rank owns a slice.
void relay_all_reduce(HostsCall& call, const ConstArrayRef& input, const ArrayRef& output,
                      ReduceOp op);

/// Collective.
void relay_broadcast(HostsCall& call, const ArrayRef& data, int root);

}  // namespace symmem::detail
