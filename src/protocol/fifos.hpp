#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include <symmem/device/config.hpp>
#include <symmem/device/packets.hpp>
#include <symmem/types.hpp>

#include "protocol/lane.hpp"
#include "protocol/protocol.hpp"
#include "protocol/signature.hpp"
#include "support/rounding.hpp"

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
  /// For a receive that may invite its sender: that of `data`.
  Location location = kOrdinaryMemory;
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

inline constexpr int kMostFifos = 16;
/// The buffers from one rank to another in a stripe.
inline constexpr int kStripeSlots = 3;
inline constexpr int kNoSlot = -1;

struct StripeHeader {
  // The values of `use`, which is for a kernel that does not take the lock.
  static constexpr std::uint32_t kUnused = 0;
  static constexpr std::uint32_t kHasEntries = 1;
  static constexpr std::uint32_t kHadEntries = 2;

  // A ticket lock, for all of the stripe but what peers write.
  alignas(kLinePair) std::uint32_t tickets;
  std::uint32_t serving;
  /// Grows whenever the table does.
  std::uint64_t posts;
  std::uint32_t use;
  std::int32_t entries;
};

/// How far a message has got in a stripe.
struct MessageProgress {
  /// In pieces.
  std::uint64_t moved;
  /// For a send: the number of its first label.
  std::uint64_t first_label;
};

/// What a block is about to do for a message.
struct SlotMove {
  std::int32_t slot;
  /// The flag of the slot's packets, if it has any.
  std::uint32_t flag;
  /// The pieces that go straight into the receive's memory, and leave the slot's buffer unused.
  std::uint32_t direct;
  /// For their sender: where that memory is mapped.
  std::byte* destination;

  [[nodiscard]] SYMMEM_INLINE std::uint32_t pieces() const { return direct == 0 ? 1 : direct; }
};

/// A message in a stripe's table.
struct StripeEntry {
  Posting posting;
  std::uint64_t request;
  MessageProgress progress;
  SlotMove move;
};

/// This rank's end of a stripe to and from one peer.
struct StripeEnd {
  static constexpr int kLabelPackets = 4;

  /// A receiver's answer to a label: the rest of that message may go straight to this place.
  struct Invitation {
    std::uint64_t label;
    Location location;
    std::int32_t tag;
  };
  struct Sent {
    std::uint64_t labels;
    /// For each slot, 16 bits that count its uses for packets.
    std::uint64_t packets;
  };

  // Written by the peer, as it fills a slot and as it empties one.
  device::Packet labels[kStripeSlots][kLabelPackets];
  Invitation invitations[kStripeSlots];

  // This rank's own.
  alignas(kLinePair) std::uint64_t told;
  std::uint64_t to_tell;
  Sent sent;
};

/// Offsets from LaneLayout::fifos on a GPU. The stripes follow a table that has, for recent
/// requests and each stripe, the request's number once it has ended there.
class StripeLayout {
 public:
  StripeLayout() = default;
  /// Beside its buffer a slot has packets: at most one for each thread of a block.
  StripeLayout(std::size_t ranks, std::size_t depth, std::size_t buffer_bytes)
      : depth_(depth),
        slot_packets_(std::min<std::size_t>(buffer_bytes / 2 / kPacketBytes, kBulkThreads)),
        ends_(news() + round_up(ranks * sizeof(std::uint64_t), kLinePair)),
        packets_(end(ranks)),
        table_(packets(ranks, 0)),
        asks_(table_ + depth * sizeof(StripeEntry)),
        stripe_bytes_(round_up(asks(ranks), kLinePair)) {}

  [[nodiscard]] SYMMEM_INLINE std::uint32_t slot_packets() const { return slot_packets_; }
  [[nodiscard]] SYMMEM_INLINE std::uint32_t ended(std::uint64_t request) const {
    return static_cast<std::uint32_t>(request % depth_) * kEndedBytes;
  }
  [[nodiscard]] SYMMEM_INLINE std::uint32_t stripe(std::uint32_t number) const {
    return depth_ * kEndedBytes + number * stripe_bytes_;
  }

  // Within a stripe, after its header.
  [[nodiscard]] SYMMEM_INLINE static std::uint32_t news() { return sizeof(StripeHeader); }
  [[nodiscard]] SYMMEM_INLINE std::uint32_t end(std::uint32_t peer) const {
    return ends_ + peer * std::uint32_t{sizeof(StripeEnd)};
  }
  [[nodiscard]] SYMMEM_INLINE std::uint32_t packets(std::uint32_t sender,
                                                    std::uint32_t slot) const {
    return packets_ + (sender * kStripeSlots + slot) * slot_packets_ * kPacketBytes;
  }
  [[nodiscard]] SYMMEM_INLINE std::uint32_t table() const { return table_; }
  [[nodiscard]] SYMMEM_INLINE std::uint32_t asks(std::uint32_t receiver) const {
    return asks_ + receiver * depth_ * std::uint32_t{sizeof(std::int32_t)};
  }

 private:
  static constexpr std::uint32_t kPacketBytes = sizeof(device::Packet);
  static constexpr std::uint32_t kEndedBytes = kMostFifos * sizeof(std::uint64_t);
  static_assert(kEndedBytes % kLinePair == 0);

  std::uint32_t depth_ = 0;
  std::uint32_t slot_packets_ = 0;
  std::uint32_t ends_ = 0;
  std::uint32_t packets_ = 0;
  std::uint32_t table_ = 0;
  std::uint32_t asks_ = 0;
  std::uint32_t stripe_bytes_ = 0;
};

}  // namespace symmem::detail
