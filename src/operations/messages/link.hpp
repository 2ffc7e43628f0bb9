#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include <symmem/error.hpp>

#include "protocol/fifos.hpp"

namespace symmem::detail {

class GroupState;

/// Carries frames to and from one peer, in order. Nothing here waits.
class Link {
 public:
  struct Limits {
    /// The largest message that is sent before it is accepted.
    std::size_t eager_bytes;
    /// How much of those the peer may have to keep for receives that it has yet to post.
    std::uint64_t credit;
  };

  explicit Link(Limits own) noexcept : limits(own) {}
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  virtual ~Link() = default;

  /// Sends a frame with the first of the bytes, and gives how many; nothing if there is no room.
  virtual std::optional<std::size_t> push(const Frame::Header& header, const std::byte* data,
                                          std::size_t bytes) = 0;
  /// Whether the next frame would have all of so many bytes, and be flushed as it is pushed.
  [[nodiscard]] virtual bool takes_at_once(std::size_t bytes) const = 0;
  /// Whether all that was pushed would arrive even if this rank left now.
  [[nodiscard]] virtual bool is_flushed() const = 0;
  /// The next frame, or null. Over a network, only asking for one makes it come.
  virtual const Frame::Header* peek() = 0;
  /// Takes that frame, and copies its payload.
  virtual void pop(std::byte* payload) = 0;

  // The total of credit that each side has given back.
  [[nodiscard]] virtual std::uint64_t released() const = 0;
  virtual void set_released(std::uint64_t total) = 0;

  /// Set once nothing more will come than what peek() can give already.
  [[nodiscard]] virtual bool is_lost() const = 0;
  [[nodiscard]] virtual Error why_lost() const = 0;

  const Limits limits;
};

/// To a rank of this host, in a host group.
std::unique_ptr<Link> make_ring_link(GroupState& group, int lane, int peer);

}  // namespace symmem::detail
