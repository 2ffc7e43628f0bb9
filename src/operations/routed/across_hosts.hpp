#pragma once

#include <span>

#include "group/collective_call.hpp"
#include "group/hosts/shards.hpp"
#include "operations/routed/routed_call.hpp"

namespace symmem::detail {

/// A matrix's first shard, and the bytes from one shard to the next.
struct Shards {
  [[nodiscard]] std::vector<Rows> operator[](std::size_t index) const {
    const auto* start = static_cast<const std::byte*>(first.data);
    return {{start + index * step, first.bytes, first.row_bytes, first.pitch}};
  }

  Rows first;
  std::size_t step;
};

[[gnu::cold]] Algorithm route_across_hosts(CollectiveCall& call, const RoutedRequest& request,
                                           SignatureFields fields, const Shards& input,
                                           const Shards& output);

[[gnu::cold]] Algorithm gather_unevenly_across_hosts(CollectiveCall& call,
                                                     const ConstArrayRef& input,
                                                     const ArrayRef& output,
                                                     std::span<const std::size_t> counts);

/// The owners may repeat.
[[gnu::cold]] Algorithm reduce_tiles_across_hosts(CollectiveCall& call, SignatureFields fields,
                                                  std::span<const Shard> tiles);

}  // namespace symmem::detail
