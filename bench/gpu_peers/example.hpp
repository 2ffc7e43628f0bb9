#pragma once

#include <cstddef>
#include <functional>

#include <symmem/device.hpp>

#include "peers.hpp"

namespace peers {

/// Collective. A window of that many packets, all zeros.
using MakeSlots = std::function<symmem::device::WindowView<symmem::device::Packet>(std::size_t)>;

/// No peer, but examples/packet_all_reduce.hpp: how near a user's kernel comes to the library's.
Variants example_all_reduce(const Rank& rank, const Reduction& job, const MakeSlots& make_slots);

}  // namespace peers
