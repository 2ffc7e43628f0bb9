#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <type_traits>
#include <utility>

#include <symmem/array_ref.hpp>
#include <symmem/buffer.hpp>
#include <symmem/device/window_view.hpp>
#include <symmem/export.hpp>
#include <symmem/types.hpp>

namespace symmem {
namespace detail {
class GroupState;
struct WindowState;

template <class T>
concept Word = std::same_as<T, std::uint32_t> || std::same_as<T, std::uint64_t>;

/// Throws unless the types are one, or either is bytes.
SYMMEM_API void check_window_type(std::string_view action, DataType array, DataType window);

/// The part of a Window that does not depend on its element type.
class SYMMEM_API WindowBase {
 public:
  WindowBase(const WindowBase&) = default;
  WindowBase& operator=(const WindowBase&) = default;
  ~WindowBase() = default;

  [[nodiscard]] int rank() const noexcept;
  [[nodiscard]] int world_size() const noexcept;
  /// Whether that rank is on this host. Any call here that names another throws.
  [[nodiscard]] bool can_reach(int rank) const noexcept;
  /// Whether an atomic operation works on that rank's memory. Between GPUs on PCIe it does not, and
  /// Update::add throws.
  [[nodiscard]] bool has_native_atomics(int rank) const noexcept;

  /// Raises this rank's flag on `peer`, after this rank's earlier writes. A flag holds one signal:
  /// a second waits until the peer has taken the first.
  void signal(int peer, int channel = 0, const Options& options = {}) const;
  /// Takes one signal from `peer`; what the peer wrote before sending it is then visible.
  void wait(int peer, int channel = 0, const Options& options = {}) const;
  /// Signals every peer and waits for every peer. Across hosts it is a collective on the lane too.
  void barrier(int channel = 0, const Options& options = {}) const;
  [[nodiscard]] int channels() const noexcept;

  /// Copies `source` to the start of this window on `peer`. The peer may read it once a later
  /// signal or update of this rank has told it so.
  void put(int peer, ConstDataRef source, const Options& options = {}) const;
  /// Fills `destination` from the start of this window on `peer`.
  void get(int peer, DataRef destination, const Options& options = {}) const;

  /// The signal pads as a window of their own: slot `channel * world_size() + sender`, zero at
  /// rest.
  [[nodiscard]] Window<std::uint32_t> signal_pad_window() const;

  /// Where each rank's allocation starts, as a table in host memory. This window begins offset()
  /// bytes further on. A group across hosts has no tables, and throws.
  [[nodiscard]] std::span<std::byte* const> buffer_pointers() const;
  [[nodiscard]] std::span<std::uint32_t* const> signal_pad_pointers() const;
  /// The same tables in the memory of the group's device.
  [[nodiscard]] std::byte* const* buffer_pointers_on_device() const;
  [[nodiscard]] std::uint32_t* const* signal_pad_pointers_on_device() const;
  [[nodiscard]] std::size_t offset() const noexcept;

  [[nodiscard]] bool has_multicast_support() const noexcept { return multicast_data() != nullptr; }
  /// Why there is no multicast, for people; empty if there is.
  [[nodiscard]] std::string_view multicast_reason() const noexcept;

 private:
  friend class symmem::Group;
  template <class>
  friend class symmem::Window;

  WindowBase(std::shared_ptr<GroupState> group, std::shared_ptr<const WindowState> state,
             Bytes local) noexcept;

  [[nodiscard]] std::byte* peer_data(int rank) const;
  [[nodiscard]] std::byte* multicast_data() const noexcept;
  [[nodiscard]] const Bytes& bytes() const noexcept { return local_; }
  [[nodiscard]] WindowBase with_bytes(Bytes local) const noexcept {
    return {group_, state_, std::move(local)};
  }
  [[nodiscard]] device::Signals signals(const Options& options) const;

  struct WordRef {
    const WindowBase& window;
    std::size_t index;
    std::size_t bytes;
  };
  /// Checks everything first, then puts `source` and updates the word.
  void put_and_update(int peer, ConstDataRef source, WordRef word, Update how, std::uint64_t value,
                      const Options& options) const;
  static void wait_for_word(int peer, WordRef word, Compare test, std::uint64_t value,
                            const Options& options);

  std::shared_ptr<GroupState> group_;
  Bytes local_;
  std::shared_ptr<const WindowState> state_;
};

}  // namespace detail

/// One buffer as it is on every rank of a group. It keeps the buffer and the peers' mappings alive.
template <class T>
class Window : public detail::WindowBase {
 public:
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

  // WindowBase's copies, for an array of this window's type. Either may also be bytes.
  void put(int peer, ConstDataRef source, const Options& options = {}) const {
    detail::check_window_type("put", source.type, kType);
    WindowBase::put(peer, source, options);
  }
  void get(int peer, DataRef destination, const Options& options = {}) const {
    detail::check_window_type("get", destination.type, kType);
    WindowBase::get(peer, destination, options);
  }

  // For windows of uint32_t or uint64_t, whose words serve as flags and counters.

  /// Sets or adds to element `index` on `peer`, atomically, after this rank's earlier writes.
  void update(int peer, std::size_t index, Update how, T value,
              const Options& options = {}) const requires detail::Word<T> {
    put_and_update(peer, {}, {*this, index, sizeof(T)}, how, value, options);
  }
  /// Waits until this rank's element `index` passes the test; what its writers wrote before is then
  /// visible. `peer` is the rank that is expected to write it, and is blamed if none does.
  void wait_until(int peer, std::size_t index, Compare test, T value,
                  const Options& options = {}) const requires detail::Word<T> {
    wait_for_word(peer, {*this, index, sizeof(T)}, test, value, options);
  }

  /// put(), then `flags.update()`.
  template <detail::Word W>
  void put_with_signal(int peer, ConstDataRef source, const Window<W>& flags, std::size_t index,
                       Update how, std::type_identity_t<W> value,
                       const Options& options = {}) const {
    detail::check_window_type("put_with_signal", source.type, kType);
    put_and_update(peer, source, {flags, index, sizeof(W)}, how, value, options);
  }

  /// A plain struct to pass to a kernel, valid while the window lives and the group is open.
  /// Its waits use `options.timeout`.
  [[nodiscard]] device::WindowView<T> view(const Options& options = {}) const {
    return {signals(options), buffer_pointers_on_device(), offset(), size(), multicast()};
  }

 private:
  friend class Group;
  friend class detail::WindowBase;
  template <class>
  friend class Window;
  static constexpr DataType kType = kDataTypeOf<T>.value_or(DataType::uint8);

  explicit Window(const WindowBase& base) noexcept : WindowBase(base) {}
};

}  // namespace symmem
