#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include <symmem/device/config.hpp>
#include <symmem/device/machine.hpp>
#include <symmem/device/wait.hpp>
#include <symmem/device/window_view.hpp>

// Data that proves its own arrival, so that it crosses a link once and needs no fence or barrier.
// A sender stores `form.pack(data)` into a slot of the receiver's memory, with store_packet(), and
// the receiver polls there. Slots start as zeros, and each serves one form alone.
//
// A slot may be sent to again once the sender has heard from its receiver in a later kernel. If all
// hear from all in each kernel, two sets of slots that take turns are enough.
namespace symmem::device {

template <int kCount>
struct Words {
  std::uint64_t values[kCount];
};

/// Any eight bytes, with the call's epoch beside each half: NCCL's LL.
struct Flagged {
  using Data = Words<1>;

  /// It must differ from the epoch of the slot's last use, and from 0 at first.
  std::uint32_t epoch;

  [[nodiscard]] SYMMEM_INLINE Packet pack(const Data& data) const {
    const std::uint64_t flag = std::uint64_t{epoch} << 32;
    return {flag | (data.values[0] & 0xFFFFFFFF), flag | data.values[0] >> 32};
  }
  template <int kCount>
  [[nodiscard]] SYMMEM_INLINE bool have_arrived(const Packet (&packets)[kCount]) const {
    std::uint32_t wrong = 0;
    SYMMEM_UNROLL
    for (int i = kCount - 1; i >= 0; --i) {
      wrong |= static_cast<std::uint32_t>(packets[i].low >> 32) ^ epoch;
      wrong |= static_cast<std::uint32_t>(packets[i].high >> 32) ^ epoch;
    }
    return wrong == 0;
  }
  [[nodiscard]] SYMMEM_INLINE Data unpack(const Packet& packet) const {
    return {(packet.low & 0xFFFFFFFF) | packet.high << 32};
  }
};

/// Sixteen bytes of floats that are to be reduced, at full width. A word with all bits set, which
/// is NaNs in every floating type, means "not yet"; as data it arrives with its top bit clear,
/// which is NaNs too. Words travel inverted, so that an empty slot is zeros. Its receiver empties
/// it.
struct Marked {
  using Data = Words<2>;

  [[nodiscard]] SYMMEM_INLINE Packet pack(const Data& data) const {
    const auto invert = [](std::uint64_t word) { return ~word | std::uint64_t{~word == 0} << 63; };
    return {invert(data.values[0]), invert(data.values[1])};
  }
  /// Without comparisons: a GPU has few registers for their results, and would take the loads in
  /// turns.
  template <int kCount>
  [[nodiscard]] SYMMEM_INLINE bool have_arrived(const Packet (&packets)[kCount]) const {
    std::uint32_t least = ~0U;
    const auto look_at = [&](std::uint64_t word) {
      const auto folded = static_cast<std::uint32_t>(word) | static_cast<std::uint32_t>(word >> 32);
      least = folded < least ? folded : least;
    };
    SYMMEM_UNROLL
    for (int i = kCount - 1; i >= 0; --i) {
      look_at(packets[i].low);
      look_at(packets[i].high);
    }
    return least != 0;
  }
  [[nodiscard]] SYMMEM_INLINE Data unpack(const Packet& packet) const {
    return {~packet.low, ~packet.high};
  }
};

namespace detail {

/// Whether `poll()` holds at once, or within `spins` more tries.
template <class Poll>
SYMMEM_INLINE bool spin(std::uint32_t spins, Poll poll) {
  bool has_come = false;
  SYMMEM_NO_UNROLL
  do {
    has_come = poll();
  } while (!has_come & (spins-- != 0));
  return has_come;
}

/// The first of them that has not arrived. A long wait is for that one alone: those of a late rank
/// come together, and a wait for each in turn would take microseconds.
template <int kCount, class Form>
SYMMEM_INLINE int find_missing(const Form& form, const Packet (&packets)[kCount]) {
  int missing = kCount - 1;
  SYMMEM_UNROLL
  for (int i = kCount - 2; i >= 0; --i) missing = form.have_arrived({packets[i]}) ? missing : i;
  return missing;
}

/// Fills each `data[i]` from `slot(i)` if `is_sent(i)`, with all loads in flight together, and else
/// with `own`. After `spins` polls it calls `wait(i)`, which is false if it gave up.
template <int kCount, Machine M, class Form, class IsSent, class Slot, class Wait>
SYMMEM_INLINE bool receive_packets(const M& machine, const Form& form, std::uint32_t spins,
                                   IsSent is_sent, Slot slot, Wait wait,
                                   const typename Form::Data& own,
                                   typename Form::Data (&data)[kCount]) {
  Packet packets[kCount];
  const auto poll = [&] {
    SYMMEM_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (is_sent(i)) packets[i] = machine.load_packet(slot(i));
    }
    return form.have_arrived(packets);
  };
  bool ok = true;
  for (;;) {
    // Anew after a long wait, which can then have their registers.
    SYMMEM_UNROLL
    for (Packet& packet : packets) packet = form.pack(own);
    if (!ok || spin(spins, poll)) [[likely]] {
      break;
    }
    ok = wait(find_missing(form, packets));
  }
  SYMMEM_UNROLL
  for (int i = 0; i < kCount; ++i) {
    data[i] = form.unpack(packets[i]);
    if (std::is_same_v<Form, Marked> && ok && is_sent(i)) machine.store_packet(slot(i), {});
  }
  return ok;
}

template <Machine M, class Form>
SYMMEM_COLD bool await_packet(const M& machine, const Watch watch, int sender, const Form form,
                              const Packet* slot) {
  return wait_until(machine, watch, sender,
                    [&] { return form.have_arrived({machine.load_packet(slot)}); });
}

}  // namespace detail

/// Takes a packet from every other rank, in the calling thread alone, and calls `visit(rank, data)`
/// for all ranks in order, with `own` for this one. Rank r's packet is at `slots[r * stride]`, in
/// this rank's memory. kBatch loads are in flight at once. False if it gave up; Group::check() says
/// why.
template <int kBatch = 8, Machine M, class Form, class Visit>
[[nodiscard]] SYMMEM_INLINE bool receive(const M& machine, const Signals& ranks, const Form& form,
                                         Packet* slots, std::uint32_t stride,
                                         const typename Form::Data& own, Visit visit) {
  SYMMEM_NO_UNROLL
  for (int first = 0; first < ranks.world_size; first += kBatch) {
    const auto slot = [&](int i) { return slots + (first + i) * stride; };
    typename Form::Data data[kBatch];
    if (!detail::receive_packets(
            machine, form, ranks.watch.spins,
            [&](int i) { return (first + i < ranks.world_size) & (first + i != ranks.rank); }, slot,
            [&](int i) {
              return detail::await_packet(detail::for_cold_code(machine), ranks.watch, first + i,
                                          form, slot(i));
            },
            own, data)) {
      return false;
    }
    SYMMEM_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (first + i < ranks.world_size) visit(first + i, data[i]);
    }
  }
  return true;
}

}  // namespace symmem::device
