#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <utility>

#include <symmem/array_ref.hpp>
#include <symmem/group.hpp>

#include "group/operand.hpp"
#include "support/errors.hpp"

namespace symmem::detail {

/// Whether every rank's shard is as long as this one's, so that the plain collective will do.
inline bool are_even(std::span<const std::size_t> counts, const Group& group,
                     const ConstArrayRef& shard) {
  return std::cmp_equal(counts.size(), group.size()) &&
         std::ranges::count(counts, shard.count) == group.size();
}

/// For uneven shards: `counts` must cut all of `whole`, and give this rank the size of `shard`.
inline void check_shard_counts(std::span<const std::size_t> counts, int rank, std::size_t ranks,
                               const ConstArrayRef& shard, const char* shard_name,
                               const ConstArrayRef& whole, const char* whole_name) {
  if (counts.size() != ranks) {
    reject("there are ", counts.size(), " counts; give one for each of the ", ranks, " ranks");
  }
  std::size_t total = 0;
  for (const std::size_t count : counts) {
    if (__builtin_add_overflow(total, count, &total)) reject("the counts overflow; check them");
  }
  check_count(whole.count, total, whole_name);
  check_count(shard.count, counts[rank], shard_name);
}

}  // namespace symmem::detail
