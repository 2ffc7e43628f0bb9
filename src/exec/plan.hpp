#pragma once

#include <cstddef>

#include <symmem/types.hpp>

#include "exec/executor.hpp"
#include "protocol/protocol_list.hpp"

// How a call is run. Every input is in the call's signature or the same on all ranks, so ranks
// that agree on the call agree on the plan. Each function throws invalid_argument if the options
// force an algorithm that cannot do the work.
namespace symmem::detail {

struct Workload {
  /// What one rank gives another.
  std::size_t bytes = 0;
  bool symmetric_input = false;
  bool symmetric_output = false;
  /// Whether the operand has a multicast address, and the switch can do the call's work on it.
  bool multicast_input = false;
  bool multicast_output = false;
  /// Whether results replace input that peers would read.
  bool overwrites_input = false;
};

struct RouteKind {
  bool reduces;
  /// As in Route.
  bool is_shared;
  /// Whether blocks are contiguous and adjacent on every rank.
  bool is_flat;
  bool has_copy_engine_form;
};

struct Plan {
  Algorithm algorithm;
  Protocol protocol;
  int blocks = 1;
  std::size_t piece_bytes = 0;
  int parts = 1;
};

Plan plan_all_reduce(const Geometry& geometry, const Workload& work, const Options& options);

/// For `copy_engine`, the plan is that of reducing one landing area's worth.
Plan plan_route(const Geometry& geometry, const Workload& work, RouteKind kind,
                const Options& options);

/// The half that moves the rows. It knows no sizes.
Plan plan_split_moves(const Geometry& geometry, bool symmetric_input, const Options& options);

/// The work's bytes count whole octets.
Plan plan_norm(const Geometry& geometry, const Workload& work, std::size_t rows,
               std::size_t columns, const Options& options);

/// Enough for that many independent items, within the call's limit.
int blocks_for(const Geometry& geometry, std::size_t items, const Options& options);

}  // namespace symmem::detail
