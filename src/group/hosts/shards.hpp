#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <vector>

#include <symmem/array_ref.hpp>

#include "group/hosts/hosts_call.hpp"

// Every collective across hosts is a table of shards, which one pipeline moves.
namespace symmem::detail {

/// Some of the caller's memory, taken as one run of bytes. With no pitch it has no gaps.
struct Rows {
  const void* data = nullptr;
  std::size_t bytes = 0;
  std::size_t row_bytes = 0;
  std::size_t pitch = 0;
};

/// It goes from its sender to its owner; with an operator, all ranks are senders. It crosses the
/// network once for each host, since on the other hosts an agent stands in for the owner.
struct Shard {
  int sender;
  int owner;
  std::size_t count;
  /// This rank's, if it sends the shard.
  std::vector<Rows> input;
  /// This rank's, if it gets the shard and wants it. It may be the same bytes as an input.
  std::vector<Rows> output;
};

struct ShardTable {
  /// A shard of bytes from each rank to each, of which a rank lists only its own. `longest` is the
  /// most that any has, or 0 if each rank has one such.
  static ShardTable between_all(const Topology& topology, std::size_t longest,
                                const std::function<std::vector<Rows>(Direction, int peer)>& rows);
  /// An all-reduce, whose output may be float32 to keep a sum of narrow floats unrounded.
  static ShardTable of_reduction(const Topology& topology, const ConstArrayRef& input,
                                 const ArrayRef& output, ReduceOp op);
  static ShardTable of_broadcast(const Topology& topology, const ArrayRef& data, int root);

  /// Collective.
  void move(HostsCall& call) const;

  DataType input_type = DataType::uint8;
  DataType output_type = input_type;
  /// Reduces by rank within each host, and then by host on the owner.
  std::optional<ReduceOp> op = {};
  /// Whether the owners pass their shards on to all ranks.
  bool spreads = false;
  /// Unless `longest` is set, the same on all ranks, and with different owners.
  std::vector<Shard> shards = {};
  std::optional<std::size_t> longest = {};
};

/// A reduction whose `output` is the results from `first` on, if its input fits in the letters.
std::optional<SmallCall> small_reduction(const Hosts& hosts, const ConstArrayRef& input,
                                         const ArrayRef& output, ReduceOp op,
                                         std::size_t first = 0);

/// Collective. A sum or avg of floats that are summed in float32, for an engine on streams.
void all_reduce_by_engine(HostsCall& call, const ConstArrayRef& input, const ArrayRef& output,
                          ReduceOp op);

}  // namespace symmem::detail
