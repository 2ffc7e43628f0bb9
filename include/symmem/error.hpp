#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include <symmem/export.hpp>

namespace symmem {

enum class ErrorCode : std::uint8_t {
  invalid_argument,  ///< This rank passed something wrong; nothing was written.
  mismatch,          ///< Ranks disagree about a call or a setting; nothing was written.
  timeout,           ///< A rank did not arrive before the deadline.
  peer_lost,         ///< A rank died, or left the group while others still needed it.
  aborted,           ///< A rank called Group::abort().
  out_of_memory,
  unavailable,  ///< A backend, library or device is missing or cannot do what was asked.
  system,       ///< The operating system or a driver refused a call.
};

/// The one exception type that the library throws.
class SYMMEM_API Error : public std::runtime_error {
 public:
  static constexpr int kNoRank = -1;

  Error(ErrorCode code, const std::string& message, int rank = kNoRank)
      : std::runtime_error(message), code_(code), rank_(rank) {}

  [[nodiscard]] ErrorCode code() const noexcept { return code_; }
  /// The rank at fault within the group, or kNoRank.
  [[nodiscard]] int rank() const noexcept { return rank_; }

 private:
  ErrorCode code_;
  int rank_;
};

}  // namespace symmem
