#pragma once

#include <cstdint>

#include <symmem/device.hpp>
#include <symmem/types.hpp>

#include "protocol/signature.hpp"

namespace symmem::detail {

/// A word of a window, and what update() or wait_until() does with it.
struct WordAccess {
  void* address;
  std::uint64_t value;
  bool is_wide;
  Update update;
  Compare compare;
};

/// One of a Window's operations on flags.
struct PadCall {
  device::Signals signals;
  Operation operation;
  int peer;
  int channel;
  WordAccess word = {};
};

SYMMEM_INLINE bool passes(std::uint64_t word, Compare compare, std::uint64_t value) {
  switch (compare) {
    case Compare::equal: return word == value;
    case Compare::not_equal: return word != value;
    case Compare::less: return word < value;
    case Compare::less_equal: return word <= value;
    case Compare::greater: return word > value;
    default: return word >= value;
  }
}

template <class Word, class M>
SYMMEM_INLINE bool access_word(const M& machine, const PadCall& call) {
  const WordAccess& access = call.word;
  auto* word = static_cast<Word*>(access.address);
  if (machine.thread() != 0) return true;
  const device::Watch& watch = call.signals.watch;
  if (call.operation == Operation::wait_until) {
    if (device::has_failed(machine, watch)) return false;
    // Acquire: pairs with the releases below.
    return device::wait_until(machine, watch, call.peer, [&] {
      return passes(machine.load_acquire(word), access.compare, access.value);
    });
  }
  if (!device::detail::may_publish(machine, watch)) {
    return device::detail::settle(machine, watch, {Status::stopped, call.peer}, call.operation);
  }
  const auto value = static_cast<Word>(access.value);
  if (access.update == Update::add) {
    return device::detail::add_to_word(machine, call.signals, call.peer, word, value);
  }
  machine.store_release(word, value);
  return true;
}

template <device::Machine M>
SYMMEM_INLINE bool run_pad_operation(const M& machine, const PadCall& call) {
  switch (call.operation) {
    case Operation::signal: return device::signal(machine, call.signals, call.peer, call.channel);
    case Operation::wait: return device::wait(machine, call.signals, call.peer, call.channel);
    case Operation::window_barrier: return device::barrier(machine, call.signals, call.channel);
    default:
      return call.word.is_wide ? access_word<std::uint64_t>(machine, call)
                               : access_word<std::uint32_t>(machine, call);
  }
}

}  // namespace symmem::detail
