#include "operations/messages/matcher.hpp"

#include <algorithm>
#include <utility>

#include <symmem/device/machine.hpp>

#include "group/failure/fault_text.hpp"
#include "support/rounding.hpp"

namespace symmem::detail {
namespace {

/// A link is not read beyond a message that would make this rank keep more of one peer's. Credit
/// keeps most links far below it.
constexpr std::size_t kMostKeptBytes = 1024 * kMiB;

/// What a receiver keeps for a message that has no receive yet.
std::size_t cost_of(const Envelope& envelope, bool is_eager) {
  constexpr std::size_t kBookkeepingBytes = 128;
  return kBookkeepingBytes + (is_eager ? envelope.bytes : 0);
}

Frame::Header header_of(Frame::Kind kind, const PendingMessage& send) {
  return {send.id, send.envelope, 0, kind};
}

}  // namespace

Matcher::Matcher(const Runtime& runtime, int rank, int ranks, Hooks hooks)
    : runtime_(runtime), rank_(rank), ranks_(ranks), hooks_(std::move(hooks)) {}

template <class Map>
auto Matcher::oldest(Map& map, int tag, int peer) {
  const auto found = map.lower_bound({tag, peer, 0});
  const bool fits = found != map.end() && found->first.tag == tag && found->first.peer == peer;
  return fits ? found : map.end();
}

Matcher::Peer& Matcher::peer_of(int rank) {
  Peer& peer = peers_[rank];
  if (!peer.link) peer.link = hooks_.connect(rank);
  return peer;
}

Matcher::Attempt Matcher::try_at_once(const Posting& message) {
  Peer& peer = peer_of(message.peer);
  Link& link = *peer.link;
  const Envelope& envelope = message.envelope;
  if (!peer.answers.empty()) return Attempt::must_post;
  if (message.is_send) {
    if (!link.takes_at_once(envelope.bytes) || !has_credit(peer, envelope))
      return Attempt::must_post;
    if (!link.push({++last_id_, envelope, 0, Frame::Kind::eager}, message.data, envelope.bytes)) {
      return Attempt::not_yet;
    }
    peer.spent += cost_of(envelope, true);
    return Attempt::passed;
  }
  if (peer.kept != 0) return Attempt::must_post;
  const Frame::Header* frame = link.peek();
  if (frame == nullptr) return Attempt::not_yet;
  if (frame->kind != Frame::Kind::eager || frame->bytes != envelope.bytes ||
      frame->envelope.tag != envelope.tag || !envelope.fits(frame->envelope)) {
    return Attempt::must_post;
  }
  link.pop(message.data);
  link.set_released(peer.released += cost_of(envelope, true));
  return Attempt::passed;
}

void Matcher::post(PendingMessage& message) {
  message.id = ++last_id_;
  if (!message.is_send) return post_receive(message);
  message.partner = message.peer;
  Peer& peer = peer_of(message.peer);
  const int tag = message.envelope.tag;
  if (oldest(sends_, tag, message.peer) == sends_.end()) peer.ready.push_back(&message);
  sends_.emplace(Key{tag, message.peer, message.id}, &message);
  // Before any receive that would overwrite its input.
  while (message.stage != Stage::ended && push_frame(peer)) {
  }
}

void Matcher::withdraw(PendingMessage& message) {
  if (!message.is_send) {
    receives_.erase({message.envelope.tag, message.peer, message.id});
    --expectations_of(message);
    return;
  }
  Peer& peer = peer_of(message.peer);
  if (message.stage == Stage::offered) {
    peer.answers.push_back(header_of(Frame::Kind::retract, message));
    --peer.expected;
  }
  std::erase(peer.ready, &message);
  leave_line(peer, message);
}

bool Matcher::advance() {
  // Few, so that the two directions of a link take turns.
  constexpr int kMostFrames = 4;
  bool has_moved = false;
  for (auto& [rank, peer] : peers_) {
    const auto is_heard = [&, &peer = peer] { return peer.expected + expected_from_any_ != 0; };
    const bool speaks = !peer.answers.empty() || !peer.ready.empty() || !peer.streaming.empty() ||
                        peer.flushing != nullptr;
    if (!speaks && !is_heard()) continue;
    // Read first: a rank may send, and leave straight after.
    const bool is_lost = peer.link->is_lost();
    bool has_peer_moved = false;
    for (int round = 0; round < kMostFrames; ++round) {
      const bool has_pushed = push_frame(peer);
      if (!(is_heard() && take_frame(rank, peer)) && !has_pushed) break;
      has_peer_moved = true;
    }
    if (is_lost && !has_peer_moved && !(is_heard() && peer.link->peek() != nullptr)) {
      lose(rank, peer);
    }
    has_moved = has_moved || has_peer_moved;
  }
  return has_moved;
}

bool Matcher::has_answers() const {
  return std::ranges::any_of(peers_, [](const auto& entry) {
    const Peer& peer = entry.second;
    return !peer.is_lost && (!peer.answers.empty() || !peer.link->is_flushed());
  });
}

void Matcher::end(PendingMessage& message) {
  message.stage = Stage::ended;
  hooks_.note_progress(message);
}

// Sending.

bool Matcher::push_frame(Peer& peer) {
  if (peer.flushing != nullptr) {
    if (!peer.link->is_flushed()) return false;
    end(*std::exchange(peer.flushing, nullptr));
    return true;
  }
  if (!peer.answers.empty()) {
    if (!peer.link->push(peer.answers.front(), nullptr, 0)) return false;
    peer.answers.pop_front();
    return true;
  }
  if (!peer.ready.empty()) return announce(peer, *peer.ready.front());
  if (peer.streaming.empty()) return false;
  PendingMessage& send = *peer.streaming.front();
  const std::optional<std::size_t> taken =
      peer.link->push(header_of(Frame::Kind::data, send), send.data + send.bytes_sent,
                      send.envelope.bytes - send.bytes_sent);
  if (!taken) return false;
  peer.streaming.pop_front();
  note_sent(peer, send, *taken);
  return true;
}

bool Matcher::has_credit(Peer& peer, const Envelope& envelope) {
  const Link& link = *peer.link;
  const std::uint64_t spent = peer.spent + cost_of(envelope, true);
  if (spent - peer.regained > link.limits.credit) peer.regained = link.released();
  return envelope.bytes <= link.limits.eager_bytes && spent - peer.regained <= link.limits.credit;
}

bool Matcher::announce(Peer& peer, PendingMessage& send) {
  const bool is_eager = has_credit(peer, send.envelope);
  const std::optional<std::size_t> taken =
      peer.link->push(header_of(is_eager ? Frame::Kind::eager : Frame::Kind::offer, send),
                      send.data, is_eager ? send.envelope.bytes : 0);
  if (!taken) return false;
  peer.ready.pop_front();
  if (is_eager) {
    peer.spent += cost_of(send.envelope, true);
    leave_line(peer, send);
    note_sent(peer, send, *taken);
  } else {
    send.stage = Stage::offered;
    ++peer.expected;
  }
  return true;
}

/// Makes way for the next send with its tag.
void Matcher::leave_line(Peer& peer, PendingMessage& send) {
  const int tag = send.envelope.tag;
  const bool is_first = oldest(sends_, tag, send.peer)->second == &send;
  sends_.erase({tag, send.peer, send.id});
  const auto next = oldest(sends_, tag, send.peer);
  if (is_first && next != sends_.end()) peer.ready.push_back(next->second);
}

void Matcher::note_sent(Peer& peer, PendingMessage& send, std::size_t bytes) {
  send.stage = Stage::moving;
  send.bytes_sent += bytes;
  hooks_.note_progress(send);
  if (send.bytes_sent < send.envelope.bytes) {
    peer.streaming.push_front(&send);
  } else {
    peer.flushing = &send;
  }
}

// Receiving.

bool Matcher::take_frame(int rank, Peer& peer) {
  const Frame::Header* next = peer.link->peek();
  if (next == nullptr) return false;
  const Frame::Header frame = *next;
  const Key key{frame.envelope.tag, rank, frame.id};
  switch (frame.kind) {
    case Frame::Kind::eager:
    case Frame::Kind::offer: return take_announcement(key, peer, frame);
    case Frame::Kind::accept:
      peer.link->pop(nullptr);
      // Unless its retraction is on the way.
      if (const auto offered = sends_.find(key); offered != sends_.end()) {
        PendingMessage& send = *offered->second;
        send.stage = Stage::moving;
        --peer.expected;
        leave_line(peer, send);
        peer.streaming.push_back(&send);
      }
      return true;
    case Frame::Kind::retract:
      peer.link->pop(nullptr);
      take_retraction(key, peer);
      return true;
    case Frame::Kind::data: break;
  }
  const auto matched = matched_.find(key);
  if (matched == matched_.end()) {
    take_payload(peer, unmatched_.at(key), frame.bytes);
    return true;
  }
  Arrival& arrival = matched->second;
  if (!make_room(*arrival.receive, arrival.bytes_arrived + frame.bytes, true)) return false;
  take_payload(peer, arrival, frame.bytes);
  if (arrival.bytes_arrived == arrival.envelope.bytes) {
    PendingMessage& receive = *arrival.receive;
    matched_.erase(matched);
    --peer.expected;
    end(receive);
  }
  return true;
}

bool Matcher::take_announcement(const Key& key, Peer& peer, const Frame::Header& frame) {
  Arrival arrival{frame.envelope, frame.kind == Frame::Kind::eager, ++last_id_};
  auto found = oldest(receives_, key.tag, key.peer);
  const auto open = oldest(receives_, key.tag, kAnyPeer);
  if (open != receives_.end() && (found == receives_.end() || open->first.id < found->first.id)) {
    found = open;
  }
  if (found != receives_.end()) {
    PendingMessage& receive = *found->second;
    receives_.erase(found);
    match(key, arrival, receive);
    make_room(receive, frame.bytes, false);
  } else {
    const std::size_t cost = cost_of(arrival.envelope, arrival.is_eager);
    if (peer.kept + cost > kMostKeptBytes) return false;
    peer.kept += cost;
    if (arrival.is_eager) arrival.stash.resize(arrival.envelope.bytes);
  }
  take_payload(peer, arrival, frame.bytes);
  file(key, std::move(arrival));
  return true;
}

void Matcher::take_payload(Peer& peer, Arrival& arrival, std::size_t bytes) {
  std::byte* start = arrival.receive != nullptr ? arrival.receive->data : arrival.stash.data();
  peer.link->pop(start + arrival.bytes_arrived);
  arrival.bytes_arrived += bytes;
  if (arrival.receive != nullptr) hooks_.note_progress(*arrival.receive);
}

void Matcher::take_retraction(const Key& key, Peer& peer) {
  if (const auto node = unmatched_.extract(key)) {
    peer.kept -= cost_of(node.mapped().envelope, node.mapped().is_eager);
    return;
  }
  PendingMessage& receive = *matched_.extract(key).mapped().receive;
  --peer.expected;
  post_receive(receive);
}

void Matcher::post_receive(PendingMessage& receive) {
  receive.stage = Stage::posted;
  receive.partner = receive.peer;
  ++expectations_of(receive);
  const int tag = receive.envelope.tag;
  auto found = oldest(unmatched_, tag, receive.peer);
  for (int rank = 0; receive.peer == kAnyPeer && rank < ranks_; ++rank) {
    peer_of(rank);
    const auto theirs = oldest(unmatched_, tag, rank);
    if (theirs == unmatched_.end()) continue;
    if (found == unmatched_.end() || theirs->second.order < found->second.order) found = theirs;
  }
  if (found == unmatched_.end()) {
    receives_.emplace(Key{tag, receive.peer, receive.id}, &receive);
    return;
  }
  auto node = unmatched_.extract(found);
  Arrival& arrival = node.mapped();
  peer_of(node.key().peer).kept -= cost_of(arrival.envelope, arrival.is_eager);
  match(node.key(), arrival, receive);
  make_room(receive, arrival.bytes_arrived, false);
  const std::vector<std::byte> stash = std::exchange(arrival.stash, {});
  if (!stash.empty()) runtime_.copy_now(stash.data(), receive.data, arrival.bytes_arrived);
  file(node.key(), std::move(arrival));
}

void Matcher::match(const Key& key, Arrival& arrival, PendingMessage& receive) {
  if (!receive.envelope.fits(arrival.envelope)) {
    throw prefixed("receive",
                   describe_mismatch(receive.envelope, rank_, arrival.envelope, key.peer));
  }
  Peer& peer = peer_of(key.peer);
  --expectations_of(receive);
  ++peer.expected;
  receive.stage = Stage::moving;
  receive.partner = key.peer;
  arrival.receive = &receive;
  if (arrival.is_eager) {
    peer.link->set_released(peer.released += cost_of(arrival.envelope, true));
  } else {
    peer.answers.push_back({key.id, arrival.envelope, 0, Frame::Kind::accept});
  }
}

void Matcher::file(const Key& key, Arrival arrival) {
  PendingMessage* receive = arrival.receive;
  if (receive != nullptr && arrival.is_eager && arrival.bytes_arrived == arrival.envelope.bytes) {
    --peer_of(key.peer).expected;
    return end(*receive);
  }
  (receive != nullptr ? matched_ : unmatched_).emplace(key, std::move(arrival));
}

/// Whether the receive may write up to `end`. A send that is in the way usually moves on at once.
/// If it does not, its input is saved: the frame that it needs may be behind the one held up here.
bool Matcher::make_room(PendingMessage& receive, std::size_t end, bool may_wait) {
  constexpr std::uint64_t kLongestHoldNs = 1'000'000;
  if (!receive.is_in_place) return true;
  PendingMessage& send = *(&receive - 1);
  if (send.bytes_sent < end) {
    const std::uint64_t now = device::ThisBlock{}.now_ns();
    if (receive.held_since_ns == 0) receive.held_since_ns = now;
    if (may_wait && now - receive.held_since_ns < kLongestHoldNs) return false;
    send.saved.assign(send.data, send.data + send.envelope.bytes);
    send.data = send.saved.data();
    receive.is_in_place = false;
  }
  receive.held_since_ns = 0;
  return true;
}

std::size_t& Matcher::expectations_of(const PendingMessage& receive) {
  return receive.peer == kAnyPeer ? expected_from_any_ : peer_of(receive.peer).expected;
}

/// Drops all that needs a peer whose last frame has been read.
void Matcher::lose(int rank, Peer& peer) {
  std::vector<PendingMessage*> lost(peer.streaming.begin(), peer.streaming.end());
  const auto drop_if = [&](std::map<Key, PendingMessage*>& messages, int from) {
    std::erase_if(messages, [&](const auto& entry) {
      if (entry.first.peer == from) lost.push_back(entry.second);
      return entry.first.peer == from;
    });
  };
  std::erase_if(unmatched_, [&](const auto& entry) {
    const Arrival& arrival = entry.second;
    const bool is_whole = arrival.is_eager && arrival.bytes_arrived == arrival.envelope.bytes;
    if (entry.first.peer != rank || is_whole) return false;
    peer.kept -= cost_of(arrival.envelope, arrival.is_eager);
    return true;
  });
  // A receive of which nothing has been written may yet get another message.
  std::vector<PendingMessage*> unmatched_again;
  std::erase_if(matched_, [&](const auto& entry) {
    if (entry.first.peer != rank) return false;
    (entry.second.bytes_arrived == 0 ? unmatched_again : lost).push_back(entry.second.receive);
    return true;
  });
  for (PendingMessage* receive : unmatched_again) post_receive(*receive);
  if (peer.flushing != nullptr) lost.push_back(std::exchange(peer.flushing, nullptr));
  drop_if(sends_, rank);
  drop_if(receives_, rank);
  peer.answers.clear();
  peer.ready.clear();
  peer.streaming.clear();
  peer.expected = 0;
  peer.is_lost = true;

  const auto is_lost = [](const auto& entry) { return entry.second.is_lost; };
  if (std::ranges::count_if(peers_, is_lost) == ranks_ - 1 &&
      peer_of(rank_).link->peek() == nullptr) {
    drop_if(receives_, kAnyPeer);
    expected_from_any_ = 0;
  }
  for (PendingMessage* message : lost) hooks_.note_loss(*message, *peer.link);
}

}  // namespace symmem::detail
