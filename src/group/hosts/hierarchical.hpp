#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include <symmem/array_ref.hpp>

#include "group/hosts/hosts_call.hpp"
#include "group/hosts/rows.hpp"

namespace symmem::detail {

/// A hierarchical collective, as shards that each have an owner. A shard crosses the network once
/// for each other host, between the owner and its agent there.
struct Hierarchical {
  struct Shard {
    int owner;
    std::size_t count;
    /// This rank's contribution: every rank's with an operator, and else the owner's.
    Rows input;
    /// Where the result goes, on the ranks that get it and want it.
    Rows output;
  };

  /// With different owners.
  std::vector<Shard> shards;
  DataType input_type;
  /// The input's, or float32 to keep a sum of narrow floats unrounded.
  DataType output_type;
  /// Reduces by rank within each host, and then by host on the owner.
  std::optional<ReduceOp> op;
  /// Whether all ranks get the results, or the owners alone.
  bool spreads;
};

/// Collective.
void run_hierarchical(HostsCall& call, Hierarchical plan);

/// A reduction whose `output` is the results from `first` on, if its input fits in the letters.
std::optional<SmallCall> small_reduction(const Hosts& hosts, const ConstArrayRef& input,
                                         const ArrayRef& output, ReduceOp op,
                                         std::size_t first = 0);

/// Collective. Each rank owns a slice.
void hierarchical_all_reduce(HostsCall& call, const ConstArrayRef& input, const ArrayRef& output,
                             ReduceOp op);

/// Collective. A sum or avg of floats that are summed in float32, for an engine on streams.
void all_reduce_by_engine(HostsCall& call, const ConstArrayRef& input, const ArrayRef& output,
                          ReduceOp op);

/// Collective.
void hierarchical_broadcast(HostsCall& call, const ArrayRef& data, int root);

}  // namespace symmem::detail
