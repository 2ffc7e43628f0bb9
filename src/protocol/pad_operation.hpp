#pragma once

#include <symmem/device.hpp>

namespace symmem::detail {

/// A Window's signal(), wait() or barrier().
struct PadCall {
  device::Signals signals;
  device::Operation operation;
  int peer;
  int channel;
};

template <device::Machine M>
SYMMEM_INLINE bool run_pad_operation(const M& machine, const PadCall& call) {
  switch (call.operation) {
    case device::Operation::signal:
      return device::signal(machine, call.signals, call.peer, call.channel);
    case device::Operation::wait:
      return device::wait(machine, call.signals, call.peer, call.channel);
    default: return device::barrier(machine, call.signals, call.channel);
  }
}

}  // namespace symmem::detail
