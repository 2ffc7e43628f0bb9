#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/collective.hpp"

// The frames of the protocols that go through the switch (NVLS). The multicast addresses are
// aligned to 16 bytes, as are the sizes.
namespace symmem::detail {

/// Does the work, and then meets the peers. Every thread fences between the two names of the
/// memory: first for what was written before, and around the barrier for what the work writes.
template <class M, class Work>
SYMMEM_INLINE bool through_switch(Session<M>& session, Work work) {
  const M& machine = session.machine;
  machine.fence_alias();
  work();
  machine.fence_alias();
  const bool ok = session.barrier();
  machine.fence_alias();
  return ok;
}

template <class M, class Work, class Common>
SYMMEM_INLINE bool run_multicast(const M& machine, const Call& call, const Remote& remote,
                                 Work work, Common common) {
  if constexpr (M::kMulticast) {
    return run_direct<Exchange::same_places>(
        machine, call, remote,
        [&](Session<M>& session) {
          return through_switch(session, [&] { work(machine); }) && session.nobody_withdrew();
        },
        common);
  } else {
    return false;
  }
}

}  // namespace symmem::detail
