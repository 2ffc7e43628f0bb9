#pragma once

#include <algorithm>
#include <cstddef>
#include <iterator>
#include <map>
#include <optional>
#include <vector>

#include <symmem/types.hpp>

namespace symmem::detail {

/// The free ranges of one segment. Neighbours merge at once, so the list depends on which extents
/// are free and not on the order in which they were freed.
class FreeList {
 public:
  struct Extent {
    std::size_t offset;
    /// Where work on its earlier contents may still be queued.
    std::vector<Stream> streams;
  };

  explicit FreeList(std::size_t bytes) : ranges_{{0, Range{bytes, {}}}} {}

  /// The start of the first range that is large enough.
  std::optional<Extent> take(std::size_t bytes) {
    const auto found = std::ranges::find_if(
        ranges_, [&](const auto& entry) { return entry.second.bytes >= bytes; });
    if (found == ranges_.end()) return std::nullopt;
    Extent extent{found->first, found->second.streams};
    auto rest = ranges_.extract(found);
    rest.key() += bytes;
    rest.mapped().bytes -= bytes;
    if (rest.mapped().bytes != 0) ranges_.insert(std::move(rest));
    return extent;
  }

  void give_back(Extent extent, std::size_t bytes) {
    const auto added =
        ranges_.emplace(extent.offset, Range{bytes, std::move(extent.streams)}).first;
    merge_with_next(added);
    if (added != ranges_.begin()) merge_with_next(std::prev(added));
  }

 private:
  struct Range {
    std::size_t bytes;
    std::vector<Stream> streams;
  };
  using Ranges = std::map<std::size_t, Range>;

  void merge_with_next(Ranges::iterator first) {
    const auto next = std::next(first);
    if (next == ranges_.end() || first->first + first->second.bytes != next->first) return;
    first->second.bytes += next->second.bytes;
    std::vector<Stream>& streams = first->second.streams;
    for (Stream stream : next->second.streams) {
      if (std::ranges::find(streams, stream) == streams.end()) streams.push_back(stream);
    }
    ranges_.erase(next);
  }

  Ranges ranges_;
};

}  // namespace symmem::detail
