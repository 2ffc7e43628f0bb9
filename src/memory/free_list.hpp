#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include <symmem/types.hpp>

namespace symmem::detail {

class PoolSegment;
/// Grows in order of creation.
using SegmentId = std::uint64_t;

/// The free ranges of any number of segments, ordered by segment and then by offset. Neighbours
/// merge at once, so the list depends on which extents are free and not on the order in which they
/// were freed. Every call takes logarithmic time.
class FreeList {
 public:
  struct Place {
    SegmentId segment;
    std::size_t offset;
    auto operator<=>(const Place&) const = default;
  };
  struct Extent {
    Place place;
    std::size_t bytes;
    PoolSegment* segment;
    /// Where work on its earlier contents may still be queued.
    std::vector<Stream> streams = {};
  };
  struct Node;

  FreeList() noexcept;
  ~FreeList();

  /// The first range that is large enough, from that segment on, or null. Valid until the list
  /// changes.
  [[nodiscard]] const Extent* first_fit(std::size_t bytes, SegmentId from = 0) const noexcept;
  /// The start of a range that first_fit() has given.
  Extent take(const Extent& range, std::size_t bytes);
  void give_back(Extent extent);
  /// Drops all of the segment's ranges.
  void forget(SegmentId segment) noexcept;

 private:
  std::unique_ptr<Node> root_;
};

}  // namespace symmem::detail
