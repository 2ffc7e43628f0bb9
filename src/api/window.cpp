#include <symmem/window.hpp>

#include <utility>

#include "group/group_state.hpp"
#include "support/errors.hpp"

namespace symmem::detail {
namespace {

void require_one_host(const GroupState& group, std::string_view action) {
  if (!group.hosts) return;
  reject(action, ": a window across hosts has no table of all ranks' pointers, and no view ",
         "for kernels; rendezvous the buffer on local_team() too, and use that window");
}

}  // namespace

WindowBase::WindowBase(std::shared_ptr<GroupState> group, std::shared_ptr<const WindowState> state,
                       Bytes local) noexcept
    : group_(std::move(group)), local_(std::move(local)), state_(std::move(state)) {}

int WindowBase::rank() const noexcept {
  return group_->world_rank;
}

int WindowBase::world_size() const noexcept {
  return group_->world_size;
}

bool WindowBase::can_reach(int rank) const noexcept {
  return rank >= 0 && rank < world_size() && group_->topology.is_near(rank);
}

bool WindowBase::has_native_atomics(int rank) const noexcept {
  return can_reach(rank) && signals({}).has_native_atomics(group_->topology.place_of(rank));
}

int WindowBase::channels() const noexcept {
  return static_cast<int>(group_->options.signal_pad_bytes / sizeof(std::uint32_t)) / group_->size;
}

Window<std::uint32_t> WindowBase::signal_pad_window() const {
  auto pads = std::make_shared<WindowState>();
  for (std::uint32_t* pad : state_->pad.peers) {
    pads->peers.push_back(reinterpret_cast<std::byte*>(pad));
  }
  pads->local = pads->peers[group_->rank];
  pads->size = group_->options.signal_pad_bytes;
  pads->why_no_multicast = state_->multicast != nullptr ? "signal pads have no multicast address"
                                                        : state_->why_no_multicast;
  pads->pad = state_->pad;
  pads->pad.buffer_table = reinterpret_cast<std::byte* const*>(state_->pad.pad_table);
  return Window<std::uint32_t>({group_, pads, {nullptr, pads->local, pads->size, local_.device}});
}

std::span<std::byte* const> WindowBase::buffer_pointers() const {
  require_one_host(*group_, "buffer_pointers");
  return state_->peers;
}

std::span<std::uint32_t* const> WindowBase::signal_pad_pointers() const {
  require_one_host(*group_, "signal_pad_pointers");
  return state_->pad.peers;
}

std::byte* const* WindowBase::buffer_pointers_on_device() const {
  require_one_host(*group_, "buffer_pointers_on_device");
  return state_->pad.buffer_table;
}

std::uint32_t* const* WindowBase::signal_pad_pointers_on_device() const {
  require_one_host(*group_, "signal_pad_pointers_on_device");
  return state_->pad.pad_table;
}

std::size_t WindowBase::offset() const noexcept {
  return static_cast<std::size_t>(local_.data - state_->local);
}

std::byte* WindowBase::peer_data(int rank) const {
  return state_->peers[group_->place_to_reach("peer", rank)] + offset();
}

std::byte* WindowBase::multicast_data() const noexcept {
  return state_->multicast == nullptr || group_->hosts ? nullptr : state_->multicast + offset();
}

std::string_view WindowBase::multicast_reason() const noexcept {
  if (group_->hosts) return "the group is on several hosts";
  if (!group_->space->no_multicast_reason.empty()) return group_->space->no_multicast_reason;
  return state_->why_no_multicast;
}

device::Signals WindowBase::signals(const Options& options) const {
  return {state_->pad.pad_table,  group_->rank,       group_->size, channels(),
          group_->watch(options), group_->plain_links};
}

}  // namespace symmem::detail
