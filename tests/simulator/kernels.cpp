// The shipped protocols on the simulated machines. See plain_accesses.hpp for how it is compiled.

#include <algorithm>
#include <utility>

#include "exec/program.hpp"
#include "operations/messages/ring.hpp"
#include "operations/protocols.hpp"
#include "protocol/pad_operation.hpp"
#include "simulator/machine.hpp"
#include "simulator/script.hpp"

namespace symmem::sim {
namespace {

using detail::Call;
using detail::Operation;
using detail::Remote;
using detail::Reuse;

constexpr int kChannels = 16;

/// `Launch::inputs` are the windows, and `Launch::outputs` a word for each block.
template <class M>
bool use_window(const M& machine, const Launch& launch) {
  const Call& call = launch.call;
  std::uint32_t* pads[kMostRanks];
  for (int rank = 0; rank < kMostRanks; ++rank) pads[rank] = address<std::uint32_t>(rank, kPadsAt);
  const std::uint64_t plain = machine.has_native_atomics() ? 0 : ~(std::uint64_t{1} << call.rank);
  const device::Signals signals{
      pads,      call.rank,  call.world_size,
      kChannels, call.watch, {plain, 0, address<std::uint32_t>(call.rank, kSlotLocksAt)}};
  const int next = detail::peer_at(call, 1);
  const int previous = detail::peer_at(call, call.world_size - 1);
  const int channel = 2 * machine.block() + (launch.kernel == Kernel::window_barrier ? 1 : 0);
  const auto run = [&](Operation operation, int peer) {
    std::byte* words = launch.outputs[operation == Operation::update ? peer : call.rank];
    const Update update = launch.kernel == Kernel::set_word ? Update::set : Update::add;
    const detail::WordAccess word{words + machine.block() * sizeof(std::uint64_t), 1,
                                  call.bytes % 8 == 0, update, Compare::equal};
    return detail::run_pad_operation(machine, {signals, operation, peer, channel, word});
  };
  if (launch.kernel == Kernel::expire) {
    return run(Operation::wait, previous) || run(Operation::wait, next);
  }
  if (launch.kernel == Kernel::share_slot) {
    return device::signal(machine, signals, next, kChannels - 1) &&
           device::wait(machine, signals, previous, kChannels - 1);
  }

  const std::size_t part = machine.block() * call.bytes;
  machine.copy(call.input + part, launch.inputs[call.rank] + part, call.bytes, Reuse::soon);
  bool ok = false;
  if (launch.kernel == Kernel::signal) {
    ok = run(Operation::signal, next) && run(Operation::wait, previous);
  } else if (launch.kernel == Kernel::window_barrier) {
    ok = run(Operation::window_barrier, call.rank);
  } else if (launch.kernel == Kernel::epoch_barrier) {
    const Addresses flags = on_all_ranks(kEpochFlagsAt);
    const device::WindowView<std::uint64_t> view{signals, flags.data(), 0, kChannels, nullptr};
    auto* counters = address<std::uint64_t>(call.rank, kEpochsAt);
    const std::uint64_t first = device::next_epoch(machine, counters);
    const std::uint64_t second = device::next_epoch(machine, counters);
    ok =
        device::epoch_barrier(machine, view, first) && device::epoch_barrier(machine, view, second);
  } else {
    machine.sync();
    ok = machine.sync_all(run(Operation::update, next) && run(Operation::wait_until, previous));
  }
  if (ok) machine.copy(launch.inputs[previous] + part, call.output + part, call.bytes, Reuse::soon);
  return ok;
}

/// 65,536 barriers are too many for a schedule, so it sets the session's private count.
template <class M>
bool gather_late(const M& machine, const Call& call, const Remote& remote) {
  return detail::run_collective(machine, call, remote, [&](detail::Session<M>& session) {
    session.phase_ = detail::Session<M>::kPhaseMask - 1;
    return detail::stream_through_staging(
        session, call.bytes, call.piece_bytes,
        [&](const detail::Piece& piece, auto slot) {
          machine.fan_out(
              call.input + piece.begin, [&](int rank) { return slot(call.rank, rank); },
              call.world_size, piece.bytes, Reuse::soon);
        },
        [&](const detail::Piece& piece, auto slot) {
          for (int rank = 0; rank < call.world_size; ++rank) {
            machine.copy(slot(rank, call.rank), call.output + rank * call.bytes + piece.begin,
                         piece.bytes, Reuse::soon);
          }
        });
  });
}

/// What the host's matcher does with a send and a receive that have met.
template <class M>
bool pass_frames(const M& machine, const Call& call, const Remote& remote) {
  using namespace device::detail;
  detail::MessageWork work = call.as<detail::MessageWork>();
  const auto move_frame = [&](detail::Posting& message) {
    const detail::Ring<M> ring(machine, call.layout, remote.lanes, call.rank, message.peer);
    std::uint64_t& left = message.envelope.bytes;
    std::size_t moved = detail::Ring<M>::kNoRoom;
    if (left != 0 && message.is_send) {
      moved = ring.push({}, message.data, std::min(left, call.piece_bytes));
    } else if (const detail::Frame::Header* frame = left != 0 ? ring.peek() : nullptr) {
      moved = frame->bytes;
      ring.pop(message.data);
    }
    if (moved == detail::Ring<M>::kNoRoom) return false;
    message.data += moved;
    left -= moved;
    return true;
  };
  const auto move_any = [&] {
    return move_frame(work.postings[0]) || move_frame(work.postings[1]);
  };
  if (work.count == 1) work.postings[1] = {};
  for (const detail::Posting& message : work.postings) {
    while (message.envelope.bytes != 0) {
      const Outcome outcome =
          wait_for(machine, call.watch, message.peer, move_any, [](int) { return false; });
      if (!settle(machine, call.watch, outcome, call.operation)) return false;
    }
  }
  return true;
}

bool run_one_of_several(const Launch& launch, Place place, const Remote& remote) {
  const bool is_first = std::exchange(place.block, 0) == 0;
  place.blocks = 1;
  const Machine<true> machine(place);
  Call call = launch.call;
  if (is_first) {
    // It may start long after the others.
    const int delay = place.thread == 0 ? scheduler.random.pick({0, 0, 300}) : 0;
    for (int turn = 0; turn < delay; ++turn) scheduler.yield();
    return detail::move_messages(machine, call, remote);
  }
  const std::uint64_t request = launch.awaited_request;
  // What Request::test() does, and its caller then.
  bool has_ended = place.thread == 0;
  for (std::uint32_t number = 0; has_ended && number < call.layout.fifo_count; ++number) {
    const detail::Stripe<Machine<true>> stripe{machine, call, {machine, call, remote, number}};
    has_ended = machine.load_acquire(stripe.ended(request)) == request;
  }
  if (has_ended) memory.note_read(call.output, call.bytes);
  detail::MessageWork{request, {}, 0, true}.put_into(call);
  return detail::move_messages(machine, call, remote);
}

template <class M>
bool run_on(const Launch& launch, const Place& place) {
  const M machine(place);
#define SYMMEM_ADDRESS(name, ...) detail::name<M>,
  static constexpr std::array kProtocols{SYMMEM_PROTOCOLS(SYMMEM_ADDRESS)};
#undef SYMMEM_ADDRESS
  const Addresses lanes = on_all_ranks(kLaneAt);
  const Remote remote{{lanes.data(), 0}, {launch.inputs.data(), 0}, {launch.outputs.data(), 0}};
  if (launch.kernel == Kernel::gather_late) return gather_late(machine, launch.call, remote);
  if (launch.kernel == Kernel::frames) return pass_frames(machine, launch.call, remote);
  if (launch.kernel == Kernel::several) return run_one_of_several(launch, place, remote);
  if (launch.kernel != Kernel::protocol) return use_window(machine, launch);
  return kProtocols[launch.protocol->index](machine, launch.call, remote);
}

}  // namespace

bool run_kernel(bool on_gpu, const Launch& launch, const Place& place) {
  return on_gpu ? run_on<Machine<true>>(launch, place) : run_on<Machine<false>>(launch, place);
}

}  // namespace symmem::sim
