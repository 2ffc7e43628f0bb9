#pragma once

#include <chrono>
#include <cstddef>
#include <utility>
#include <vector>

#include "bootstrap/socket/link.hpp"
#include "bootstrap/transport.hpp"

namespace symmem::detail {

/// A Unix socket to each peer.
class SocketTransport final : public Transport {
 public:
  explicit SocketTransport(int size) : Transport(size), links_(static_cast<std::size_t>(size)) {}

  void attach(int peer, Link link) { links_[peer] = std::move(link); }
  [[nodiscard]] bool is_attached(int peer) const { return links_[peer].descriptor() >= 0; }

  void send(int peer, const Frame& frame) override { links_[peer].send(frame); }
  void progress(std::chrono::milliseconds patience) override;
  [[nodiscard]] bool is_flushed(int peer) const override { return links_[peer].is_flushed(); }
  [[nodiscard]] int hangup_descriptor(int peer) const override { return links_[peer].descriptor(); }
  [[nodiscard]] bool has_hung_up(int peer) const override { return links_[peer].has_ended(); }

 private:
  std::vector<Link> links_;
};

}  // namespace symmem::detail
