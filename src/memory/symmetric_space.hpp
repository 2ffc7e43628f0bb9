#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "backend/backend.hpp"
#include "memory/address_map.hpp"
#include "memory/pool_state.hpp"
#include "runtime/queued_work.hpp"

namespace symmem::detail {

/// A group's symmetric addresses: which of its ranks' segments are mapped to each other, and what
/// lies at a local address.
class SymmetricSpace {
 public:
  /// `queued` is the group's work on a GPU; null on the host.
  SymmetricSpace(Mapper& mapper, std::shared_ptr<QueuedWork> queued) noexcept
      : mapper_(mapper), queued_(std::move(queued)) {}

  /// Collective. Joins a range of every rank, and gives it a Location that none has had. The
  /// segments are mapped unless just these are mapped already.
  [[nodiscard]] Region join(Step& step, const std::shared_ptr<PoolSegment>& segment,
                            std::size_t offset, std::size_t bytes);

  /// Drops `resource` once no queued call of the group can be using it.
  void release(std::shared_ptr<const void> resource) const noexcept;

  /// After a failure: no pool may hand out again what a straggler can still reach.
  void quarantine();

  AddressMap addresses;
  /// Why the group uses no multicast address, even where a mapping has one; empty if it does.
  std::string no_multicast_reason;

 private:
  struct Mapped {
    std::weak_ptr<const Mapping> mapping;
    std::weak_ptr<PoolSegment> segment;
  };

  std::shared_ptr<const Mapping> find_or_map(Step& step, const std::vector<SegmentId>& ids,
                                             const std::shared_ptr<PoolSegment>& segment);

  Mapper& mapper_;
  std::shared_ptr<QueuedWork> queued_;
  Location next_location_ = kOrdinaryMemory;
  std::mutex mutex_;
  /// By every rank's segment.
  std::map<std::vector<SegmentId>, Mapped> mapped_;
};

}  // namespace symmem::detail
