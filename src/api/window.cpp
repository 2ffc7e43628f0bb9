#include <symmem/window.hpp>

#include <utility>

#include "api/fault_text.hpp"
#include "api/group_state.hpp"
#include "support/errors.hpp"

namespace symmem {
namespace {

using detail::GroupState;
using device::Operation;

void check_rank(std::string_view action, int rank, int size) {
  if (rank >= 0 && rank < size) return;
  detail::reject(action, ": rank ", rank, " is not in a group of ", size, "; use 0 to ", size - 1);
}

void run(GroupState& group, const detail::PadCall& call, Stream stream) {
  const std::string_view action = detail::name_of(call.operation);
  check_rank(action, call.peer, call.signals.world_size);
  if (call.channel < 0 || call.channel >= call.signals.channels) {
    detail::reject(action, ": channel ", call.channel, " does not exist; use 0 to ",
                   call.signals.channels - 1, ", or raise GroupOptions::signal_pad_bytes");
  }
  detail::Supervisor& supervisor = *group.supervisor;
  if (!supervisor.is_calm()) {
    supervisor.check(action);
    // On the host an expiry belongs to the thread that waited.
    if (group.options.device.is_cuda()) supervisor.check_expiry(action);
  }
  if (group.ledger.needs_audit()) group.audit(action);
  if (group.executor->run(call, stream)) return;
  supervisor.check(action);
  supervisor.check_expiry(action);
  // Another thread's wait expired at the same moment, and that thread has taken the report.
  throw detail::describe({device::Status::timeout,
                          call.operation,
                          call.peer,
                          call.channel,
                          call.signals.watch.timeout_ns,
                          {},
                          {}},
                         *group.team);
}

}  // namespace

WindowBase::WindowBase(std::shared_ptr<GroupState> group,
                       std::shared_ptr<const detail::SharedBlock> block,
                       detail::Bytes local) noexcept
    : group_(std::move(group)), local_(std::move(local)), block_(std::move(block)) {}

int WindowBase::rank() const noexcept {
  return group_->rank;
}

int WindowBase::world_size() const noexcept {
  return group_->size;
}

void WindowBase::signal(int peer, int channel, const Options& options) const {
  run(*group_, {signals(options), Operation::signal, peer, channel}, options.stream);
}

void WindowBase::wait(int peer, int channel, const Options& options) const {
  run(*group_, {signals(options), Operation::wait, peer, channel}, options.stream);
}

void WindowBase::barrier(int channel, const Options& options) const {
  run(*group_, {signals(options), Operation::window_barrier, rank(), channel}, options.stream);
}

int WindowBase::channels() const noexcept {
  return static_cast<int>(group_->options.signal_pad_bytes / sizeof(std::uint32_t)) / world_size();
}

std::span<std::uint32_t> WindowBase::signal_pad(int rank) const {
  check_rank("signal_pad", rank, world_size());
  return {block_->pad.peers[rank], group_->options.signal_pad_bytes / sizeof(std::uint32_t)};
}

std::span<std::byte* const> WindowBase::buffer_pointers() const noexcept {
  return block_->peers;
}

std::span<std::uint32_t* const> WindowBase::signal_pad_pointers() const noexcept {
  return block_->pad.peers;
}

std::byte* const* WindowBase::buffer_pointers_on_device() const noexcept {
  return block_->pad.buffer_table;
}

std::uint32_t* const* WindowBase::signal_pad_pointers_on_device() const noexcept {
  return block_->pad.pad_table;
}

std::size_t WindowBase::offset() const noexcept {
  return static_cast<std::size_t>(local_.data - block_->local);
}

std::byte* WindowBase::peer_data(int rank) const {
  check_rank("peer", rank, world_size());
  return block_->peers[rank] + offset();
}

std::byte* WindowBase::multicast_data() const noexcept {
  return block_->multicast == nullptr ? nullptr : block_->multicast + offset();
}

std::string_view WindowBase::multicast_reason() const noexcept {
  if (block_->multicast != nullptr || block_->mapping->multicast == nullptr) {
    return block_->mapping->multicast_reason;
  }
  return "the buffer lies at different places in the ranks' segments; allocate alike on every rank";
}

device::Signals WindowBase::signals(const Options& options) const {
  return {block_->pad.pad_table, rank(), world_size(), channels(), group_->watch(options)};
}

}  // namespace symmem
