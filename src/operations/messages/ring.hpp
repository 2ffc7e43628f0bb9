#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/call.hpp"
#include "protocol/fifos.hpp"

namespace symmem::detail {

/// Frames and their payloads between this rank and one peer, in the receiver's lane. Nothing here
/// waits. One thread at a time uses it.
template <class M>
class Ring {
 public:
  static constexpr std::size_t kNoRoom = ~std::size_t{0};

  SYMMEM_INLINE Ring(const M& on, const LaneLayout& layout, const Peers& lanes, int rank, int peer)
      : machine(on),
        depth_(layout.fifo_depth),
        capacity_(2 * layout.fifo_half_bytes),
        own_(end_in(lanes[rank], layout, peer)),
        theirs_(end_in(lanes[peer], layout, rank)),
        inbox_(lanes[rank] + layout.fifo_buffers + std::size_t{capacity_} * peer),
        outbox_(lanes[peer] + layout.fifo_buffers + std::size_t{capacity_} * rank) {}

  /// The most bytes that the next frame can have.
  [[nodiscard]] SYMMEM_INLINE std::uint32_t next_piece() const {
    // Several pieces fit, so that the two ranks copy at the same time.
    const std::uint32_t piece = capacity_ / 4 > kLinePair ? capacity_ / 4 : kLinePair;
    const std::uint32_t left = capacity_ - (own_.bytes_sent & (capacity_ - 1));
    return left < piece ? left : piece;
  }

  /// Sends a frame with the first of the bytes, and gives how many those are.
  [[nodiscard]] SYMMEM_INLINE std::size_t push(Frame::Header header, const std::byte* data,
                                               std::size_t bytes) const {
    const std::uint32_t at = own_.bytes_sent & (capacity_ - 1);
    const std::uint32_t most = next_piece();
    header.bytes = bytes < most ? static_cast<std::uint32_t>(bytes) : most;
    const std::uint32_t room = room_for(header.bytes);
    if (!has_room(room)) {
      // Acquire: the receiver has read what is about to be overwritten.
      const std::uint64_t word = machine.load_acquire(&own_.acknowledged);
      own_.last_acknowledged = {static_cast<std::uint32_t>(word >> 32),
                                static_cast<std::uint32_t>(word)};
      if (!has_room(room)) return kNoRoom;
    }
    Frame& frame = frame_in(theirs_, own_.frames_sent);
    machine.copy(data, room == 0 ? frame.payload : outbox_ + at, header.bytes, Reuse::soon);
    frame.header = header;
    // Release: covers the header and the payload.
    machine.store_release(&frame.number, ++own_.frames_sent);
    own_.bytes_sent += room;
    return header.bytes;
  }

  /// The next frame from the peer; null if it has yet to come.
  [[nodiscard]] SYMMEM_INLINE const Frame::Header* peek() const {
    const Frame& frame = frame_in(own_, own_.frames_taken);
    // Acquire: pairs with the release in push().
    return machine.load_acquire(&frame.number) == own_.frames_taken + 1 ? &frame.header : nullptr;
  }

  /// Takes the frame that peek() gave.
  SYMMEM_INLINE void pop(std::byte* payload) const {
    const Frame& frame = frame_in(own_, own_.frames_taken);
    const std::uint32_t room = room_for(frame.header.bytes);
    machine.copy(room == 0 ? frame.payload : inbox_ + (own_.bytes_taken & (capacity_ - 1)), payload,
                 frame.header.bytes, Reuse::later);
    own_.bytes_taken += room;
    // Release: pairs with the acquire in push().
    machine.store_release(&theirs_.acknowledged, ++own_.frames_taken << 32 | own_.bytes_taken);
  }

  // A count that each receiver keeps for its sender. Relaxed: it guards no memory of the ring's.
  [[nodiscard]] SYMMEM_INLINE std::uint64_t released() const {
    return machine.load_relaxed(&own_.released);
  }
  SYMMEM_INLINE void set_released(std::uint64_t total) const {
    machine.store_relaxed(&theirs_.released, total);
  }

 private:
  SYMMEM_INLINE static RingEnd& end_in(std::byte* lane, const LaneLayout& layout, int peer) {
    return *reinterpret_cast<RingEnd*>(lane + layout.fifos + ring_bytes(layout.fifo_depth) * peer);
  }
  [[nodiscard]] SYMMEM_INLINE Frame& frame_in(RingEnd& end, std::uint64_t count) const {
    return reinterpret_cast<Frame*>(&end + 1)[count & (depth_ - 1)];
  }
  SYMMEM_INLINE static std::uint32_t room_for(std::uint32_t bytes) {
    return bytes <= Frame::kInlineBytes ? 0 : (bytes + kLinePair - 1) / kLinePair * kLinePair;
  }
  [[nodiscard]] SYMMEM_INLINE bool has_room(std::uint32_t room) const {
    const RingCursor& taken = own_.last_acknowledged;
    return static_cast<std::uint32_t>(own_.frames_sent) - taken.frames < depth_ &&
           own_.bytes_sent - taken.bytes + room <= capacity_;
  }

  const M& machine;  // NOLINT(readability-identifier-naming): as all protocols call it.
  /// Both are powers of two.
  std::uint32_t depth_;
  std::uint32_t capacity_;
  RingEnd& own_;
  RingEnd& theirs_;
  const std::byte* inbox_;
  std::byte* outbox_;
};

}  // namespace symmem::detail
