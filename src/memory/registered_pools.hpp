#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include <symmem/pool.hpp>

#include "backend/backend.hpp"
#include "memory/pool_state.hpp"
#include "memory/symmetric_space.hpp"

namespace symmem::detail {

/// The pools that are registered with a group, and how each of their segments is.
class RegisteredPools : public std::enable_shared_from_this<RegisteredPools> {
 public:
  struct Member {
    std::weak_ptr<PoolState> pool;
    Registration registration;
    /// Set for NewSegments::immediate.
    std::shared_ptr<const std::function<void()>> on_growth;
    /// The same on every rank.
    std::uint64_t number = 0;
  };

  /// A segment that a step has registered. Nothing changes until commit().
  struct Added {
    std::shared_ptr<PoolSegment> segment;
    std::uint64_t member;
    Registration registration;
    std::shared_ptr<const Region> region;
  };
  using Draft = std::vector<Added>;

  RegisteredPools(std::shared_ptr<SymmetricSpace> space, Mapper& mapper) noexcept
      : space_(std::move(space)), mapper_(mapper) {}

  // The collective steps, one at a time with what follows them.

  /// Checks that all ranks ask alike, and numbers the newcomer.
  [[nodiscard]] Draft prepare_admission(Step& step, Member& newcomer);
  void admit(Member newcomer, Draft draft);

  /// Checks that all ranks mean the same registered pool.
  [[nodiscard]] Member identify(Step& step, const PoolState& pool) const;
  /// Registers the pool's new segments, in order of creation.
  [[nodiscard]] Draft prepare_sync(Step& step, const Member& member);
  [[nodiscard]] Draft prepare_sync_of_all(Step& step);
  void commit(Draft draft);

  /// Local, between set-up steps. Registers the new segments of a pool whose mode is local.
  void sync_locally(const PoolState& pool);
  /// Compares symmetric pools even if the backend does not need that.
  void always_compare() noexcept { always_compares_ = true; }

  /// Local. The group's queued calls must have ended.
  void remove(const Member& member);
  void clear() noexcept;

  [[nodiscard]] std::optional<Registration> registration_of(const void* address) const;

 private:
  struct Record {
    std::uint64_t member;
    Registration registration;
    std::shared_ptr<const Region> region;
  };

  [[nodiscard]] PoolState::Segments unregistered(PoolState::Segments segments) const;
  [[nodiscard]] Draft draft_of(const Member& member, const PoolState::Segments& added);
  void map_as_windows(Step& step, const PoolState::Segments& segments);
  void map_unmapped(Step& step, PoolState::Segments segments);
  void compare_segments(Step& step, const PoolState::Segments& segments) const;
  [[nodiscard]] std::shared_ptr<const Region> region_of(SegmentId segment) const;
  template <class Predicate>
  std::vector<Record> take_records(Predicate matches);

  std::shared_ptr<SymmetricSpace> space_;
  Mapper& mapper_;
  std::vector<Member> members_;
  std::uint64_t admitted_ = 0;
  bool always_compares_ = false;
  /// Guards the records, which a pool on any thread may erase.
  mutable std::mutex mutex_;
  std::map<SegmentId, Record> records_;
};

}  // namespace symmem::detail
