#include "bootstrap/socket/socket_mesh.hpp"

#include <poll.h>

#include <algorithm>
#include <bitset>
#include <chrono>
#include <cstddef>
#include <list>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <symmem/device/config.hpp>

#include "bootstrap/deadline.hpp"
#include "bootstrap/interruption.hpp"
#include "bootstrap/launch/exit_notice.hpp"
#include "bootstrap/socket/abstract_socket.hpp"
#include "bootstrap/socket/handshake.hpp"
#include "bootstrap/socket/link.hpp"
#include "bootstrap/socket/socket_transport.hpp"
#include "support/errors.hpp"

// Every rank listens under its own number and calls the ranks below it. The caller speaks first; it
// is answered only if it knows the key, and no descriptor is sent before the handshake is over.
namespace symmem::detail {
namespace {

/// Beyond this the oldest silent connection is dropped. If that was a rank's, it calls again.
constexpr std::size_t kMaxHandshakes = kMaxRanks + 8;
constexpr std::size_t kMaxHandshakeBytesBesideKey = 8192;
/// Short, since a death must be raised within a second.
constexpr std::chrono::milliseconds kFarewellAfterDeath{250};
constexpr std::chrono::milliseconds kLookForEndsEvery{50};

/// A connection whose other end has sent no handshake yet.
struct Connection {
  Link link;
  /// Whom this rank called; nothing if it was called.
  std::optional<int> callee;
};

struct Arrival {
  Connection connection;
  Handshake handshake;
};

class MeshBuilder {
 public:
  MeshBuilder(const Meeting& meeting, std::string_view version)
      : meeting_(meeting),
        own_{meeting.key, std::string(version), meeting.rank, meeting.size, meeting.terms},
        largest_size_(meeting.size),
        transport_(std::make_unique<SocketTransport>(meeting.size)) {}

  std::unique_ptr<Transport> build() {
    try {
      connect_all();
    } catch (const Error& error) {
      cancel(error);
      if (farewell_) spread(error);
      throw;
    }
    return std::move(transport_);
  }

 private:
  void connect_all() {
    if (own_.size == 1) return;
    const Deadline deadline(meeting_.timeout);
    listener_ = listen_at(socket_name(own_.key, own_.rank));
    if (!listener_) raise_conflict(duplicate_error(own_.rank));
    reached_.set(own_.rank);

    while (true) {
      call_ranks_below(own_.rank);
      arrivals_ = await_handshakes();
      // Before admitting anyone: a rank that has cancelled may be back with its next attempt.
      check_attached_peers();
      for (; !arrivals_.empty(); arrivals_.pop_front()) admit(arrivals_.front());

      const std::vector<int> absent = unreached_below(own_.size);
      if (absent.empty()) return;
      check_ended(absent);
      if (deadline.has_passed()) throw absence_error(absent, meeting_.timeout);
      throw_if_interrupted();
      if (meeting_.while_waiting) meeting_.while_waiting();
    }
  }

  [[nodiscard]] std::vector<int> unreached_below(int limit) const {
    return ranks_where(limit, [&](int rank) { return !reached_[rank]; });
  }

  void call_ranks_below(int limit) {
    for (const int rank : unreached_below(limit)) {
      const auto is_called = [&](const Connection& other) { return other.callee == rank; };
      if (std::ranges::any_of(connections_, is_called)) continue;
      if (UniqueFd socket = connect_to(socket_name(own_.key, rank))) {
        connections_.push_back({Link(std::move(socket)), rank});
        connections_.back().link.send(own_.frame());
      }
    }
  }

  void sleep_until_contacted() const {
    std::vector<pollfd> sockets{{listener_.get(), POLLIN, 0}};
    for (const Connection& connection : connections_) {
      sockets.push_back({connection.link.descriptor(), POLLIN, 0});
    }
    ::poll(sockets.data(), sockets.size(), kPollInterval.count());
  }

  void accept_callers() {
    // Bounded, so that a flood of strangers cannot keep this rank from its peers and its deadline.
    for (int left = kMaxRanks; listener_ && left > 0; --left) {
      UniqueFd socket = accept_from(listener_);
      if (!socket) break;
      connections_.push_back({Link(std::move(socket)), std::nullopt});
    }
  }

  /// The members of this meeting whose handshake has come since the last call. Drops strangers.
  std::list<Arrival> await_handshakes() {
    sleep_until_contacted();
    accept_callers();

    std::list<Arrival> arrivals;
    for (Connection& connection : std::exchange(connections_, {})) {
      connection.link.flush();
      const auto frame = connection.link.receive(own_.key.size() + kMaxHandshakeBytesBesideKey);
      if (!frame) {
        if (!connection.link.has_ended()) connections_.push_back(std::move(connection));
      } else if (auto handshake = Handshake::in(*frame); handshake && handshake->key == own_.key) {
        arrivals.push_back({std::move(connection), std::move(*handshake)});
      }
    }
    while (connections_.size() > kMaxHandshakes) {
      connections_.erase(
          std::ranges::find(connections_, std::optional<int>(), &Connection::callee));
    }
    return arrivals;
  }

  void answer(Arrival& arrival) {
    if (!arrival.connection.callee) arrival.connection.link.send(own_.frame());
    reached_.set(arrival.handshake.rank);
    largest_size_ = std::max(largest_size_, arrival.handshake.size);
  }

  void admit(Arrival& arrival) {
    const Handshake& other = arrival.handshake;
    const bool is_duplicate = reached_[other.rank];
    answer(arrival);
    if (!other.refusal.empty()) throw Cancellation::in({.message = {other.refusal}}).error();
    if (other.version != own_.version) {
      raise_conflict(disagreement_error(own_.rank, "symmem " + own_.version, other.rank,
                                        "symmem " + other.version));
    }
    if (other.terms != own_.terms || other.size != own_.size) {
      raise_conflict(disagreement_error(own_.rank, own_.terms, other.rank, other.terms));
    }
    if (is_duplicate) raise_conflict(duplicate_error(other.rank));
    transport_->attach(other.rank, std::move(arrival.connection.link));
  }

  void check_attached_peers() {
    transport_->progress({});
    for (int peer = 0; peer < own_.size; ++peer) {
      for (const Frame& frame : transport_->inbox(peer)) {
        if (frame.kind == FrameKind::cancellation) throw Cancellation::in(frame).error();
      }
    }
    for (int peer = 0; peer < own_.size; ++peer) {
      if (transport_->has_hung_up(peer)) raise_death(peer);
    }
  }

  /// News counts one look later, by when whatever the rank sent before its end has been read.
  void check_ended(const std::vector<int>& absent) {
    if (meeting_.job.empty() || !next_look_.has_passed()) return;
    next_look_ = Deadline(kLookForEndsEvery);
    if (ended_ && !reached_[*ended_]) raise_death(*ended_);
    const auto found =
        std::ranges::find_if(absent, [&](int rank) { return has_ended(meeting_.job, rank); });
    ended_ = found != absent.end() ? std::optional(*found) : std::nullopt;
  }

  [[noreturn]] void raise_death(int peer) {
    farewell_ = kFarewellAfterDeath;
    throw death_error(peer);
  }

  [[noreturn]] void raise_conflict(const Error& error) {
    farewell_ = kFlushTime;
    throw error;
  }

  /// Tells the ranks that have this one's handshake, which would take a bare hang-up for its death.
  /// They may still be connecting, or already be in the first step.
  void cancel(const Error& error) {
    Cancellation cancellation = Cancellation::of(error);
    if (error.rank() == Error::kNoRank) {
      cancellation.rank = own_.rank;
      cancellation.text = concat(kJoinStep, " failed on rank ", own_.rank, ": ", error.what());
    }
    const Frame frame = cancellation.frame(0);
    for (int peer = 0; peer < own_.size; ++peer) {
      if (transport_->is_attached(peer)) transport_->send(peer, frame);
    }
    for (Arrival& arrival : std::exchange(arrivals_, {})) arrival.connection.link.send(frame);
    for (Connection& connection : connections_) {
      if (connection.callee) connection.link.send(frame);
    }
  }

  /// Tells the ranks that are not attached, which would otherwise wait until their deadline. Only
  /// ranks that found the fault do so: hearsay could chase the ranks' next attempts forever.
  void spread(const Error& error) {
    own_.refusal = Cancellation::of(error).frame(0).message.bytes;
    // Earlier calls went out without the refusal.
    connections_.remove_if(
        [](const Connection& connection) { return connection.callee.has_value(); });
    const Deadline deadline(std::min(*farewell_, meeting_.timeout));
    // Ranks that know already, and are back. They call again once these connections close.
    std::vector<Arrival> next_attempts;
    while (!unreached_below(largest_size_).empty() && !deadline.has_passed()) {
      call_ranks_below(largest_size_);
      for (Arrival& arrival : await_handshakes()) {
        if (reached_[arrival.handshake.rank] && arrival.handshake.refusal.empty()) {
          next_attempts.push_back(std::move(arrival));
        } else {
          answer(arrival);
        }
      }
    }
  }

  const Meeting& meeting_;
  Handshake own_;
  /// The largest world size that any rank has claimed.
  int largest_size_;
  std::unique_ptr<SocketTransport> transport_;
  UniqueFd listener_;
  std::list<Connection> connections_;
  /// Those whose handshake has come and are not admitted yet.
  std::list<Arrival> arrivals_;
  /// The ranks that have exchanged handshakes with this one.
  std::bitset<kMaxRanks> reached_;
  /// How long to spread a conflict or a death that this rank has found for itself.
  std::optional<Duration> farewell_;
  Deadline next_look_{kLookForEndsEvery};
  std::optional<int> ended_;
};

}  // namespace

std::unique_ptr<Transport> meet_over_sockets(const Meeting& meeting, std::string_view version) {
  return MeshBuilder(meeting, version).build();
}

}  // namespace symmem::detail
