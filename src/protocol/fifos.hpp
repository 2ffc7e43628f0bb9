#pragma once

#include <cstddef>
#include <cstdint>

#include <symmem/device/config.hpp>
#include <symmem/types.hpp>

#include "protocol/lane.hpp"
#include "protocol/signature.hpp"

// The part of a lane that carries messages: on the host a ring from each peer, and on a GPU a few
// stripes. operations/messages has the protocols.
namespace symmem::detail {

/// What a message says of itself. Its receive must expect just that.
struct Envelope {
  std::uint64_t bytes;
  std::int32_t tag;
  /// The messages that the rank had rejected on the lane when it posted this one.
  std::uint16_t rejected;
  DataType type;

  [[nodiscard]] SYMMEM_INLINE bool fits(const Envelope& other) const {
    return bytes == other.bytes && rejected == other.rejected && type == other.type;
  }

  // In a Fault.
  [[nodiscard]] SYMMEM_INLINE Signature quoted() const {
    return {{bytes, static_cast<std::uint64_t>(tag), rejected, static_cast<std::uint64_t>(type)}};
  }
  static Envelope in(const Signature& quote) noexcept {
    return {quote.words[0], static_cast<std::int32_t>(quote.words[1]),
            static_cast<std::uint16_t>(quote.words[2]), static_cast<DataType>(quote.words[3])};
  }
};

inline constexpr int kAnyPeer = -1;

/// A send or a receive, checked by the host.
struct Posting {
  std::byte* data;
  Envelope envelope;
  std::int32_t peer;
  bool is_send;
  /// For a receive: whether it overwrites the input of the send before it.
  bool is_in_place;
};

/// One cache line of a ring.
struct alignas(kLinePair / 2) Frame {
  enum class Kind : std::uint8_t {
    eager,    ///< Announces a message, and has its first bytes.
    offer,    ///< Announces a message, whose bytes follow once it is accepted.
    accept,   ///< From the receiver.
    retract,  ///< Takes back an offer.
    data,
  };
  static constexpr std::size_t kInlineBytes = 24;

  struct Header {
    /// The sender's number for the message.
    std::uint64_t id;
    Envelope envelope;
    /// Of the payload.
    std::uint32_t bytes;
    Kind kind;
  };

  /// From 1. It is written last.
  std::uint64_t number;
  Header header;
  /// A payload that fits.
  std::byte payload[kInlineBytes];
};
static_assert(sizeof(Frame) == kLinePair / 2);

/// A place in a ring. Both counts wrap.
struct RingCursor {
  std::uint32_t frames;
  std::uint32_t bytes;
};

/// This rank's end of the rings to and from one peer. The frames from that peer follow it.
struct RingEnd {
  // Written by the peer as a receiver.
  alignas(kLinePair) std::uint64_t acknowledged;
  std::uint64_t released;
  // This rank's own.
  alignas(kLinePair) std::uint64_t frames_sent;
  std::uint64_t frames_taken;
  std::uint32_t bytes_sent;
  std::uint32_t bytes_taken;
  RingCursor last_acknowledged;
};

constexpr std::size_t ring_bytes(std::size_t frames) noexcept {
  return sizeof(RingEnd) + frames * sizeof(Frame);
}

inline constexpr int kMostFifos = 8;
/// The buffers from one rank to another in a stripe.
inline constexpr int kStripeSlots = 3;
inline constexpr int kNoSlot = -1;

struct StripeHeader {
  // A ticket lock, for all of the stripe but what peers write.
  alignas(kLinePair) std::uint32_t tickets;
  std::uint32_t serving;
  /// Grows whenever the table does.
  std::uint64_t posts;
  /// Whether there are entries, for a kernel that does not take the lock.
  std::uint32_t is_used;
  std::int32_t entries;
};

/// A message in a stripe's table.
struct StripeEntry {
  Posting posting;
  std::uint64_t request;
  /// How many of its pieces have moved.
  std::uint64_t moved;
  /// The slot through which the next is about to.
  std::int32_t slot;
};

/// This rank's end of a stripe to and from one peer.
struct StripeEnd {
  /// Written by the peer, with the slot's data.
  struct Label {
    Envelope envelope;
    /// Counts the pieces between the two ranks.
    std::uint64_t number;
  } labels[kStripeSlots];

  // This rank's own.
  alignas(kLinePair) std::uint64_t told;
  std::uint64_t to_tell;
  std::uint64_t pieces_sent;
};

/// Offsets from LaneLayout::fifos on a GPU. The stripes follow a table that has, for recent
/// requests and each stripe, the request's number once it has ended there.
class StripeLayout {
 public:
  SYMMEM_INLINE StripeLayout(std::size_t ranks, std::size_t depth) : ranks_(ranks), depth_(depth) {}

  [[nodiscard]] SYMMEM_INLINE std::size_t ended(std::uint64_t request) const {
    return request % depth_ * kMostFifos * sizeof(std::uint64_t);
  }
  [[nodiscard]] SYMMEM_INLINE std::size_t stripe(std::size_t number) const {
    const std::size_t each = lines(asks() + ranks_ * depth_ * sizeof(std::int32_t));
    return lines(depth_ * kMostFifos * sizeof(std::uint64_t)) + number * each;
  }

  // Within a stripe, after its header.
  [[nodiscard]] SYMMEM_INLINE static std::size_t news() { return sizeof(StripeHeader); }
  [[nodiscard]] SYMMEM_INLINE std::size_t ends() const {
    return news() + lines(ranks_ * sizeof(std::uint64_t));
  }
  [[nodiscard]] SYMMEM_INLINE std::size_t table() const {
    return ends() + ranks_ * sizeof(StripeEnd);
  }
  [[nodiscard]] SYMMEM_INLINE std::size_t asks() const {
    return table() + lines(depth_ * sizeof(StripeEntry));
  }

 private:
  SYMMEM_INLINE static std::size_t lines(std::size_t bytes) {
    return (bytes + kLinePair - 1) / kLinePair * kLinePair;
  }

  std::size_t ranks_;
  std::size_t depth_;
};

}  // namespace symmem::detail
