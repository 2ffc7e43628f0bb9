#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include <symmem/error.hpp>

#include "bootstrap/team.hpp"
#include "support/wire.hpp"

namespace symmem::detail {

inline constexpr std::size_t kMaxMessageBytes = std::size_t{16} << 20;

enum class FrameKind : std::uint8_t {
  handshake,  ///< The first frame each way on a socket.
  opening,  ///< The sender has arrived at the step; carries the step's name, and perhaps its first
            ///< data.
  data,     ///< The sender's part of a gather.
  closing,  ///< The sender's body has returned.
  cancellation,  ///< The step has failed; carries a Cancellation.
};

/// What one rank sends to another.
struct Frame {
  FrameKind kind = FrameKind::handshake;
  /// Counts a team's steps. Step 0 forms the team.
  std::uint64_t step = 0;
  Message message = {};
  /// The sender attached a descriptor, but the receiving process had no room for it.
  bool lost_descriptor = false;
};

/// Why a step has failed, in the words that every other rank raises.
struct Cancellation {
  ErrorCode code = ErrorCode::system;
  int rank = Error::kNoRank;
  std::string text = {};
  /// The team cannot go on.
  bool is_fatal = false;
  /// The sender had not seen all ranks arrive, so some may have skipped the step.
  bool is_early = false;
  /// The sender's StepOptions::position.
  std::uint64_t position = 0;
  /// The sender only stopped waiting, for a step with this digest of its name and terms; or 0.
  std::uint64_t withdrawn = 0;

  static Cancellation of(const Error& error) { return {error.code(), error.rank(), error.what()}; }

  static Cancellation in(const Frame& frame) {
    Cancellation it;
    decode(frame.message.bytes, it.code, it.rank, it.text, it.is_fatal, it.is_early, it.position,
           it.withdrawn);
    return it;
  }

  [[nodiscard]] Frame frame(std::uint64_t step) const {
    return {FrameKind::cancellation,
            step,
            {encode(code, rank, text, is_fatal, is_early, position, withdrawn)}};
  }

  [[nodiscard]] Error error() const { return {code, text, rank}; }
};

}  // namespace symmem::detail
