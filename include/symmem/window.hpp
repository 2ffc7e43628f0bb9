#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <utility>

#include <symmem/buffer.hpp>
#include <symmem/device/window_view.hpp>
#include <symmem/export.hpp>
#include <symmem/types.hpp>

namespace symmem {
namespace detail {
class GroupState;
struct SharedBlock;
}  // namespace detail

/// The part of a Window that does not depend on its element type.
class SYMMEM_API WindowBase {
 public:
  WindowBase(std::shared_ptr<detail::GroupState> group,
             std::shared_ptr<const detail::SharedBlock> block, detail::Bytes local) noexcept;
  WindowBase(const WindowBase&) = default;
  WindowBase& operator=(const WindowBase&) = default;
  ~WindowBase() = default;

  [[nodiscard]] int rank() const noexcept;
  [[nodiscard]] int world_size() const noexcept;

  /// Raises this rank's flag on `peer`, after this rank's earlier writes. A flag holds one signal:
  /// a second waits until the peer has taken the first.
  void signal(int peer, int channel = 0, const Options& options = {}) const;
  /// Takes one signal from `peer`; what the peer wrote before sending it is then visible.
  void wait(int peer, int channel = 0, const Options& options = {}) const;
  /// Signals every peer and waits for every peer.
  void barrier(int channel = 0, const Options& options = {}) const;
  [[nodiscard]] int channels() const noexcept;

  /// A rank's signal pad: slot `channel * world_size() + sender`, zero at rest.
  [[nodiscard]] std::span<std::uint32_t> signal_pad(int rank) const;

  /// Where each rank's allocation starts, as a table in host memory. This window begins offset()
  /// bytes further on.
  [[nodiscard]] std::span<std::byte* const> buffer_pointers() const noexcept;
  [[nodiscard]] std::span<std::uint32_t* const> signal_pad_pointers() const noexcept;
  /// The same tables in the memory of the group's device.
  [[nodiscard]] std::byte* const* buffer_pointers_on_device() const noexcept;
  [[nodiscard]] std::uint32_t* const* signal_pad_pointers_on_device() const noexcept;
  [[nodiscard]] std::size_t offset() const noexcept;

  [[nodiscard]] bool has_multicast_support() const noexcept { return multicast_data() != nullptr; }
  /// Why there is no multicast, for people; empty if there is.
  [[nodiscard]] std::string_view multicast_reason() const noexcept;

 protected:
  [[nodiscard]] std::byte* peer_data(int rank) const;
  [[nodiscard]] std::byte* multicast_data() const noexcept;
  [[nodiscard]] const detail::Bytes& bytes() const noexcept { return local_; }
  [[nodiscard]] WindowBase with_bytes(detail::Bytes local) const noexcept {
    return {group_, block_, std::move(local)};
  }
  [[nodiscard]] device::Signals signals(const Options& options) const;

 private:
  std::shared_ptr<detail::GroupState> group_;
  detail::Bytes local_;
  std::shared_ptr<const detail::SharedBlock> block_;
};

/// One buffer as it is on every rank of a group. It keeps the buffer and the peers' mappings alive.
template <class T>
class Window : public WindowBase {
 public:
  explicit Window(const WindowBase& base) noexcept : WindowBase(base) {}

  /// Elements per rank.
  [[nodiscard]] std::size_t size() const noexcept { return bytes().size / sizeof(T); }
  [[nodiscard]] Buffer<T> local() const noexcept { return Buffer<T>(bytes()); }

  /// That rank's elements, at an address of the group's device.
  [[nodiscard]] std::span<T> peer(int rank) const {
    return {reinterpret_cast<T*>(peer_data(rank)), size()};
  }

  /// Reaches these elements of all ranks at once, for multimem instructions alone; null without
  /// multicast.
  [[nodiscard]] T* multicast() const noexcept { return reinterpret_cast<T*>(multicast_data()); }

  /// The same elements on every rank. Local; shares this window's signal pad.
  [[nodiscard]] Window slice(std::size_t offset, std::size_t count) const {
    return Window(with_bytes(detail::slice(bytes(), offset, count, sizeof(T))));
  }
  template <class U>
  [[nodiscard]] Window<U> as() const {
    return Window<U>(with_bytes(detail::reinterpret(bytes(), sizeof(U), alignof(U))));
  }

  /// A plain struct to pass to a kernel, valid while the window lives and the group is open.
  /// Its waits use `options.timeout`.
  [[nodiscard]] device::WindowView<T> view(const Options& options = {}) const {
    return {signals(options), buffer_pointers_on_device(), offset(), size(), multicast()};
  }
};

}  // namespace symmem
