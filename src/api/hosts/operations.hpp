#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include <symmem/norm.hpp>

#include "api/hosts/flows.hpp"
#include "api/hosts/relay.hpp"
#include "api/routed_call.hpp"
#include "protocol/call.hpp"

// The public operations across hosts. Their arguments have been checked.
namespace symmem::detail {

class CollectiveCall;

[[gnu::cold]] Algorithm barrier_across_hosts(CollectiveCall& call, const SignatureFields& fields);

[[gnu::cold]] Algorithm all_reduce_across_hosts(CollectiveCall& call, ConstArrayRef input,
                                                ArrayRef output, ReduceOp op);

/// A matrix's first block, and the bytes from one block to the next.
struct Blocks {
  [[nodiscard]] Rows operator[](std::size_t index) const noexcept {
    return {first.data + index * step, first.bytes, first.row_bytes, first.pitch};
  }

  Rows first;
  std::size_t step;
};

[[gnu::cold]] Algorithm route_across_hosts(CollectiveCall& call, const RoutedRequest& request,
                                           SignatureFields fields, const Blocks& input,
                                           const Blocks& output);

/// The owners may repeat.
[[gnu::cold]] Algorithm reduce_tiles_across_hosts(CollectiveCall& call, SignatureFields fields,
                                                  std::span<const Relay::Block> tiles);

[[gnu::cold]] Algorithm norm_across_hosts(CollectiveCall& call, ConstArrayRef input,
                                          ArrayRef output, const RmsNorm& norm);

/// The two halves of a send_receive; a half is absent if it has no rank.
struct MessagePair {
  ConstArrayRef input;
  std::optional<int> to;
  ConstArrayRef output;
  std::optional<int> from;
};

/// Completes the halves whose peers are on other hosts, and returns the rest, with places for
/// ranks. Its input may now be a copy, which `kept` then holds.
[[gnu::cold]] MessagePair pass_messages_across_hosts(CollectiveCall& call, MessagePair pair,
                                                     Buffer<std::byte>& kept);

/// The rows that an exchange of Splits moves.
struct SplitFlows {
  std::vector<Flow> flows;
  std::size_t longest = 0;
};

/// Does the work of plan_splits for `call.work`, on the host.
[[gnu::cold]] SplitFlows plan_splits_across_hosts(CollectiveCall& call, SignatureFields fields);

/// Ends a set-up step that each host has taken, on all with the same outcome: it throws `failure`,
/// or another rank's, or that ranks differ in `step`.
void conclude_across_hosts(GroupState& group, Duration timeout, std::string_view step,
                           const std::optional<Error>& failure);

}  // namespace symmem::detail
