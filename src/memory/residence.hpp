#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "backend/backend.hpp"

namespace symmem::detail {

using Ranges = std::vector<std::span<std::byte>>;

/// Whether there is memory behind a segment. Each group that needs it holds a claim, and the memory
/// goes when the last of those is suspended. Safe from several threads, and never waits for a peer.
class Residence {
 public:
  /// It ends with its last reference.
  struct Claim;

  /// What a group says of the segment when it suspends. Ranges may overlap.
  struct Terms {
    /// The extents that it speaks for, when the last group suspends. A segment that has any other
    /// in use stays. May be empty.
    std::function<Ranges()> known = {};
    /// What must come back as it is.
    Ranges kept = {};
  };

  Residence(std::shared_ptr<Segment> segment, Device device) noexcept;
  ~Residence();

  /// Whether it has memory, and no suspended group has a say in how long that stays.
  [[nodiscard]] bool is_awake() const noexcept { return is_awake_; }

  /// Keeps the memory from going, but only resume() brings it back.
  [[nodiscard]] std::shared_ptr<Claim> claim();
  /// The segment is a Reservation, which has `used_bytes` in use. If this throws, it stays.
  void suspend(Claim& claim, const Terms& terms, std::size_t used_bytes);
  void resume(Claim& claim);
  /// For a group that will never resume. If `is_in_use`, the memory comes back, unless it can with
  /// another group.
  void withdraw(Claim& claim, bool is_in_use);

 private:
  class Copy;

  [[nodiscard]] bool has_suspended_claim() const;
  void bring_back();

  const std::shared_ptr<Segment> segment_;
  const Device device_;
  std::atomic<bool> is_awake_ = true;

  /// Guards the rest, and the claims.
  std::mutex mutex_;
  bool has_memory_ = true;
  std::vector<std::weak_ptr<Claim>> claims_;
  std::vector<std::shared_ptr<const Copy>> copies_;
};

/// A backend's Allocator for a group's own use, which remembers what it has given.
class ScratchAllocator final : public Allocator {
 public:
  explicit ScratchAllocator(std::unique_ptr<Allocator> backend) noexcept
      : backend_(std::move(backend)) {}

  [[nodiscard]] std::size_t granularity() const override { return backend_->granularity(); }
  [[nodiscard]] std::size_t available() const override { return backend_->available(); }
  [[nodiscard]] std::shared_ptr<Segment> allocate(std::size_t bytes) const override;
  /// Of any size. It is not among the segments(), and so keeps its memory in a suspension.
  [[nodiscard]] std::shared_ptr<Segment> allocate_lasting(std::size_t bytes) const;

  [[nodiscard]] std::vector<std::shared_ptr<Segment>> segments() const;

 private:
  std::unique_ptr<Allocator> backend_;
  mutable std::mutex mutex_;
  mutable std::vector<std::weak_ptr<Segment>> given_;
};

}  // namespace symmem::detail
