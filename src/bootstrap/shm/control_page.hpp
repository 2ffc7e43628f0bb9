#pragma once

#include <cstddef>
#include <memory>
#include <optional>

#include <symmem/error.hpp>
#include <symmem/types.hpp>

#include "bootstrap/shm/membership.hpp"
#include "bootstrap/shm/shm_transport.hpp"
#include "support/unique_fd.hpp"

namespace symmem::detail {

/// Memory that all ranks of a team share, with a slot for each rank's fate. Copies refer to the
/// same control page, and every method is safe from any thread.
class ControlPage {
 public:
  /// A control page that only this process sees.
  static ControlPage in_memory(int size);
  /// The file behind a control page that processes share.
  static UniqueFd create_file(int size);
  static ControlPage in_file(const UniqueFd& file, int size);

  [[nodiscard]] int size() const noexcept { return size_; }

  [[nodiscard]] bool is_gone(int rank) const noexcept;
  /// A normal exit counts as leaving.
  [[nodiscard]] bool has_left(int rank) const noexcept;
  /// Whether the rank's process ended without leaving.
  [[nodiscard]] bool has_died(int rank) const noexcept;
  [[nodiscard]] std::optional<Error> failure_of(int rank) const;
  [[nodiscard]] Error why_gone(int rank) const;
  [[nodiscard]] std::byte* notes(int rank) const noexcept;
  [[nodiscard]] Membership::Page& membership(int rank) const noexcept;
  [[nodiscard]] ShmTransport::Page& inbox(int rank) const noexcept;

  /// For the rank itself. The first error wins.
  void mark_failed(int rank, const Error& error) const noexcept;
  void mark_left(int rank) const noexcept;
  /// See note_normal_exit(). The rank is not gone yet.
  void mark_exiting(int rank) const noexcept;
  /// For any rank that sees the process end; see has_exited_normally() for the other arguments.
  /// The first verdict holds for all. Means nothing for a rank that has left.
  void mark_ended(int rank, int socket, Duration patience = {}) const noexcept;

  /// A liveness lock is a robust mutex: the kernel marks it when the thread that holds it dies,
  /// whatever the process's forked children keep open. Returns false where the system has no such
  /// mutexes.
  [[nodiscard]] bool lock_liveness(int rank) const noexcept;
  /// On the thread that holds it.
  void unlock_liveness(int rank) const noexcept;
  /// Whether the rank's liveness lock shows that its process is ending.
  [[nodiscard]] bool has_lost_liveness(int rank) const noexcept;

 private:
  struct Slot;

  ControlPage(int size, int flags, int file);
  [[nodiscard]] Slot& slot(int rank) const noexcept;

  std::shared_ptr<Slot> slots_;
  int size_;
};

}  // namespace symmem::detail
