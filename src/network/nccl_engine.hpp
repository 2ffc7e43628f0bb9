#pragma once

#include <memory>

#include <symmem/types.hpp>

#include "network/directory.hpp"
#include "network/engine.hpp"

namespace symmem::detail::nccl {

/// Collective. An engine for the device's memory, with tags from 0 to `queues` - 1.
std::shared_ptr<Engine> make_engine(const Directory& directory, Device device, int queues,
                                    Duration timeout);

}  // namespace symmem::detail::nccl
