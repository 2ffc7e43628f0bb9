#pragma once

#include <optional>
#include <string>

#include <symmem/device/config.hpp>

#include "bootstrap/frame.hpp"
#include "support/wire.hpp"

namespace symmem::detail {

/// The first frame each way on a socket. Like the frame header, its layout is fixed for all
/// versions.
struct Handshake {
  std::string key = {};
  std::string version = {};
  int rank = 0;
  int size = 0;
  std::string terms = {};
  /// If not empty, the meeting has failed, and this is a cancellation's message.
  std::string refusal = {};

  static std::optional<Handshake> in(const Frame& frame) {
    if (frame.kind != FrameKind::handshake) return std::nullopt;
    Handshake it;
    try {
      decode(frame.message.bytes, it.key, it.version, it.rank, it.size, it.terms, it.refusal);
    } catch (const Error&) {
      return std::nullopt;
    }
    if (it.rank < 0 || it.rank >= it.size || it.size > kMaxRanks) return std::nullopt;
    return it;
  }

  [[nodiscard]] Frame frame() const {
    return {FrameKind::handshake, 0, {encode(key, version, rank, size, terms, refusal)}};
  }
};

}  // namespace symmem::detail
