#include <symmem/window.hpp>

#include <utility>

#include "api/fault_text.hpp"
#include "api/group_state.hpp"
#include "api/operand.hpp"

namespace symmem {
namespace {

using detail::GroupState;

void check_rank(std::string_view action, int rank, int size) {
  detail::naming_errors(action, [&] { detail::check_rank(rank, size, "rank"); });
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

int WindowBase::channels() const noexcept {
  return static_cast<int>(group_->options.signal_pad_bytes / sizeof(std::uint32_t)) / world_size();
}

std::span<std::uint32_t> WindowBase::signal_pad(int rank) const {
  check_rank("signal_pad", rank, world_size());
  return {block_->pad.peers[rank], group_->options.signal_pad_bytes / sizeof(std::uint32_t)};
}

Window<std::uint32_t> WindowBase::signal_pad_window() const {
  auto pads = std::make_shared<detail::SharedBlock>();
  for (std::uint32_t* pad : block_->pad.peers) {
    pads->peers.push_back(reinterpret_cast<std::byte*>(pad));
  }
  pads->local = pads->peers[rank()];
  pads->size = group_->options.signal_pad_bytes;
  pads->mapping = block_->mapping;
  pads->pad = block_->pad;
  pads->pad.buffer_table = reinterpret_cast<std::byte* const*>(block_->pad.pad_table);
  return Window<std::uint32_t>({group_, pads, {nullptr, pads->local, pads->size, local_.device}});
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
  if (!group_->space->multicast_veto.empty()) return group_->space->multicast_veto;
  if (block_->multicast != nullptr || block_->mapping->multicast == nullptr) {
    return block_->mapping->multicast_reason;
  }
  if (!local_.allocation) return "signal pads have no multicast address";
  return "the buffer lies at different places in the ranks' segments; allocate alike on every rank";
}

device::Signals WindowBase::signals(const Options& options) const {
  return {block_->pad.pad_table, rank(), world_size(), channels(), group_->watch(options)};
}

}  // namespace symmem
