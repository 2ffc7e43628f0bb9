#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>

#include <symmem/error.hpp>

#include "bootstrap/team.hpp"
#include "protocol/signature.hpp"

namespace symmem::detail {

/// Each rank's public record of which block every new buffer's rendezvous gave it. A cached block
/// needs no exchange, so this is where ranks whose pools have drifted apart find out.
class DriftCheck {
 public:
  /// Its part of a rank's Team::notes(), at their start.
  static constexpr std::size_t kNoteBytes = 4096;

  explicit DriftCheck(const Team& team) noexcept : team_(team) {}

  /// One thread at a time.
  void record(Location block, std::size_t bytes) noexcept;
  [[nodiscard]] std::uint64_t count() const noexcept;

  [[nodiscard]] bool needs_audit() const noexcept {
    return needs_audit_.load(std::memory_order_relaxed);
  }
  /// Compares this rank's record with each peer's, as far as both go. Of two ranks that differ, at
  /// least the later one sees it. Safe from any thread.
  [[nodiscard]] std::optional<Error> audit() const;

  /// For a rank that waits in an exchange: whether a peer found a cached block instead.
  [[nodiscard]] std::optional<Error> find_peer_ahead() const;

  /// After an expiry a signal may arrive that nobody takes, so the pads of that time are not to be
  /// handed to new buffers. Ranks that miss the news go on to differ, which the audit finds.
  void note_expiry() noexcept;
  /// Whether a rank has noted one between that entry and the next that this rank will record.
  [[nodiscard]] bool has_expiry_since(std::uint64_t number) const noexcept;

 private:
  const Team& team_;
  mutable std::atomic<bool> needs_audit_ = false;
};

}  // namespace symmem::detail
