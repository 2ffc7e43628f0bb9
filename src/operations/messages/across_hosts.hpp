#pragma once

#include <memory>
#include <span>
#include <vector>

#include "group/collective_call.hpp"
#include "group/requests/request_state.hpp"
#include "protocol/fifos.hpp"

namespace symmem::detail {

/// Enqueues a GPU's messages with tag 0 to and from other hosts. The request stands for the other
/// `parts` too.
std::shared_ptr<RequestState> start_far_messages(GroupState& group, const CollectiveCall& call,
                                                 std::span<const Posting> postings,
                                                 std::vector<std::shared_ptr<RequestState>> parts);

}  // namespace symmem::detail
