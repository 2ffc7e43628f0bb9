#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "operations/messages/link.hpp"
#include "runtime/runtime.hpp"

namespace symmem::detail {

class MessageRequest;

/// A message of a request that the host moves.
struct PendingMessage : Posting {
  enum class Stage : std::uint8_t {
    posted,
    offered,
    moving,  ///< It has met its other end, or is on its way there. It cannot be withdrawn.
    ended,
  };

  MessageRequest* request = nullptr;
  Stage stage = Stage::posted;
  std::uint64_t id = 0;
  /// The rank at the other end, once that is known.
  int partner = kAnyPeer;
  /// Of a send.
  std::size_t bytes_sent = 0;
  /// A copy of a send's input, if a receive had to overwrite that first.
  std::vector<std::byte> saved = {};
  /// Since when a receive has been waiting for its send to get out of the way.
  std::uint64_t held_since_ns = 0;
};

/// Pairs sends with receives, and moves their data through the links. Nothing here waits, and one
/// thread at a time uses it. After a throw it must only be destroyed.
///
/// A small message is sent at once, as long as the sender has credit; the receiver keeps it if it
/// has to get at a frame behind it. Any other is offered, and stays with its sender until a receive
/// accepts it. A link is read only while something is expected from it.
class Matcher {
 public:
  struct Hooks {
    std::function<std::unique_ptr<Link>(int peer)> connect;
    /// Some of a message's data has moved, or all if its stage is `ended`.
    std::function<void(PendingMessage&)> note_progress;
    /// The message can never end, and has been dropped.
    std::function<void(PendingMessage&, const Link&)> note_loss;
  };

  Matcher(const Runtime& runtime, int rank, int ranks, Hooks hooks);

  enum class Attempt : std::uint8_t { passed, not_yet, must_post };
  /// Passes a message of one frame without any bookkeeping. For when none is pending.
  Attempt try_at_once(const Posting& message);

  /// It must stay where it is until it has ended, or has been withdrawn or lost.
  void post(PendingMessage& message);
  /// For one that is not moving yet.
  void withdraw(PendingMessage& message);
  /// A bounded amount of work. False if there was none to do.
  bool advance();
  /// Whether frames have yet to go out, though perhaps for no message.
  [[nodiscard]] bool has_answers() const;

 private:
  using Stage = PendingMessage::Stage;

  /// Orders the messages of one tag and peer by age.
  struct Key {
    int tag;
    int peer;
    std::uint64_t id;

    auto operator<=>(const Key&) const = default;
  };

  /// A message that a peer has announced.
  struct Arrival {
    Envelope envelope;
    bool is_eager;
    /// Among all peers' arrivals.
    std::uint64_t order;
    PendingMessage* receive = nullptr;
    std::size_t bytes_arrived = 0;
    /// Where its data goes until it has a receive.
    std::vector<std::byte> stash = {};
  };

  struct Peer {
    std::unique_ptr<Link> link;
    /// What goes out, most urgent first: frames without data, the first unannounced send of each
    /// tag, and the rest of the data.
    std::deque<Frame::Header> answers;
    std::deque<PendingMessage*> ready;
    std::deque<PendingMessage*> streaming;
    /// A send whose last frame the link has yet to flush.
    PendingMessage* flushing = nullptr;
    /// Receives from it, and offers to it.
    std::size_t expected = 0;
    // Credit: used by this rank, known to be given back, and given back to the peer.
    std::uint64_t spent = 0;
    std::uint64_t regained = 0;
    std::uint64_t released = 0;
    /// What its arrivals without a receive cost.
    std::size_t kept = 0;
    bool is_lost = false;
  };

  template <class Map>
  static auto oldest(Map& map, int tag, int peer);
  Peer& peer_of(int rank);

  bool push_frame(Peer& peer);
  static bool has_credit(Peer& peer, const Envelope& envelope);
  bool announce(Peer& peer, PendingMessage& send);
  void leave_line(Peer& peer, PendingMessage& send);
  void note_sent(Peer& peer, PendingMessage& send, std::size_t bytes);

  bool take_frame(int rank, Peer& peer);
  bool take_announcement(const Key& key, Peer& peer, const Frame::Header& frame);
  void take_payload(Peer& peer, Arrival& arrival, std::size_t bytes);
  void take_retraction(const Key& key, Peer& peer);
  void post_receive(PendingMessage& receive);
  void match(const Key& key, Arrival& arrival, PendingMessage& receive);
  void file(const Key& key, Arrival arrival);
  bool make_room(PendingMessage& receive, std::size_t end, bool may_wait);
  std::size_t& expectations_of(const PendingMessage& receive);

  void lose(int rank, Peer& peer);
  void end(PendingMessage& message);

  const Runtime& runtime_;
  int rank_;
  int ranks_;
  Hooks hooks_;
  std::map<int, Peer> peers_;
  std::uint64_t last_id_ = 0;
  std::size_t expected_from_any_ = 0;
  /// Those that are not moving yet. Only the first of a tag is ever announced, so that taking it
  /// back cannot change which receive the others get.
  std::map<Key, PendingMessage*> sends_;
  std::map<Key, PendingMessage*> receives_;
  std::map<Key, Arrival> unmatched_;
  std::map<Key, Arrival> matched_;
};

}  // namespace symmem::detail
