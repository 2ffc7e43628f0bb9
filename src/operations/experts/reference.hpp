#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

#include <symmem/experts.hpp>

namespace symmem::selftest {

/// What the calls with a fixed capacity must give, as plain loops over all ranks' choices.
struct RoutingModel {
  using Routes = std::vector<std::int32_t>;

  [[nodiscard]] std::size_t ranks() const { return ids.size(); }

  [[nodiscard]] std::int64_t first_expert(std::size_t rank) const {
    return static_cast<std::int64_t>(
        std::reduce(experts_by_rank.data(), experts_by_rank.data() + rank));
  }

  /// By rank; by expert, each has `room` rows.
  [[nodiscard]] Routes routes(std::size_t rank, ExpertLayout layout, std::size_t room = 0) const {
    Routes all(ranks() * capacity * top_k, -1);
    std::vector<std::size_t> earlier(experts_by_rank[rank]);
    for_each_arrival(rank, [&](std::size_t at, std::int64_t id, std::size_t own) {
      const std::size_t route = layout == ExpertLayout::by_rank ? id : own * room + earlier[own]++;
      all[at] = static_cast<std::int32_t>(route);
    });
    return all;
  }

  [[nodiscard]] Routes counts(std::size_t rank) const {
    Routes all(experts_by_rank[rank]);
    for_each_arrival(rank, [&](std::size_t, std::int64_t, std::size_t own) { ++all[own]; });
    return all;
  }

  /// The most rows that any expert gets.
  [[nodiscard]] std::size_t most_rows() const {
    std::int32_t most = 0;
    for (std::size_t rank = 0; rank < ranks(); ++rank) {
      for (const std::int32_t count : counts(rank)) most = std::max(most, count);
    }
    return most;
  }

  /// The routes that belong to one sender's token.
  [[nodiscard]] std::span<const std::int32_t> choices(const Routes& routes,
                                                      std::size_t slot) const {
    return std::span(routes).subspan(slot * top_k, top_k);
  }

  [[nodiscard]] bool has_come(const Routes& routes, std::size_t slot) const {
    return std::ranges::max(choices(routes, slot)) >= 0;
  }

  /// Calls `visit(index of the route, expert, the same among the rank's own)`.
  template <class Visit>
  void for_each_arrival(std::size_t rank, Visit visit) const {
    const std::int64_t first = first_expert(rank);
    const std::int64_t end = first_expert(rank + 1);
    for (std::size_t sender = 0; sender < ranks(); ++sender) {
      for (std::size_t entry = 0; entry < ids[sender].size(); ++entry) {
        const std::int64_t id = ids[sender][entry];
        if (id >= first && id < end) visit(sender * capacity * top_k + entry, id, id - first);
      }
    }
  }

  std::vector<std::size_t> experts_by_rank;
  std::size_t top_k;
  std::size_t capacity;
  /// By sender.
  std::vector<std::vector<std::int64_t>> ids = {};
};

}  // namespace symmem::selftest
