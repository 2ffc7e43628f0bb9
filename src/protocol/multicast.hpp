#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/collective.hpp"

// The frame of the protocols that go through the switch (NVLS). The multicast addresses are aligned
// to 16 bytes, as are the sizes.
//
// Every thread fences between the two names of the memory: after the opening exchange, for what was
// written before the call, and around the closing barrier, for what is written in it.
namespace symmem::detail {

template <class M, class Work, class Common>
SYMMEM_INLINE bool run_multicast(const M& machine, const Call& call, const Remote& remote,
                                 Work work, Common common) {
  if constexpr (M::kMulticast) {
    return run_direct<Exchange::same_places>(
        machine, call, remote,
        [&](Session<M>& session) {
          machine.fence_alias();
          work(machine);
          machine.fence_alias();
          const bool ok = session.barrier() && session.nobody_withdrew();
          machine.fence_alias();
          return ok;
        },
        common);
  } else {
    return false;
  }
}

}  // namespace symmem::detail
