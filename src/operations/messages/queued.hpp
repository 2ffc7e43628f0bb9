#pragma once

#include <memory>
#include <span>

#include "group/collective_call.hpp"
#include "group/requests/request_state.hpp"
#include "protocol/fifos.hpp"

// The host's side of messages between the GPUs of one host. Peers are places in its team.
namespace symmem::detail {

Plan plan_messages(const CollectiveCall& call);

/// One kernel, which takes its turn among the lane's collectives too.
void enqueue_messages(GroupState& group, CollectiveCall& call, std::span<const Posting> postings);

/// `options` are the call's own, and are changed meanwhile.
std::shared_ptr<RequestState> start_queued_messages(GroupState& group, CollectiveCall& call,
                                                    Options& options,
                                                    std::span<const Posting> postings);

}  // namespace symmem::detail
