#pragma once

#include <cstdint>

#include "protocol/call.hpp"
#include "protocol/fifos.hpp"

namespace symmem::detail {

/// What one kernel of move_messages is to do.
struct MessageWork {
  static constexpr int kMostPostings = 2;

  /// Its number on the lane; 0 for a blocking call, of which there is one at a time.
  std::uint64_t request;
  /// Of two in a blocking call, the first is a send and the second a receive.
  Posting postings[kMostPostings];
  int count;
  /// If not, the kernel ends once they are posted.
  bool waits;

  // A small call's time goes by the instructions on one thread's path, so the host works these out.
  StripeLayout layout = {};
  /// The most that a message can have to go as packets.
  std::uint32_t small_bytes = 0;

  /// The call must have its lane's layout. A single posting is also put second.
  void put_into(Call& call) const {
    MessageWork& work = call.set(*this);
    if (count == 1) work.postings[1] = postings[0];
    work.layout =
        StripeLayout(call.world_size, call.layout.fifo_depth, call.layout.fifo_half_bytes);
    work.small_bytes = call.layout.fifo_count * work.layout.slot_packets() * sizeof(Words<1>);
  }
};

}  // namespace symmem::detail
