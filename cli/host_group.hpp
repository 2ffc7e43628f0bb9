#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include <symmem/collectives.hpp>
#include <symmem/group.hpp>

#include "cli/ranks.hpp"

namespace symmem::cli {

/// How ranks pool their times and verdicts: a host group beside the one under test, which runs no
/// kernel and leaves that group's state alone. Every call is collective.
class HostGroup {
 public:
  explicit HostGroup(const Rank& rank)
      : group_(rank.join_unsplit(
            {.backend = Backend::host, .timeout = rank.options().timeout, .name = "timing"})) {}

  void barrier() const { symmem::barrier(group_); }
  [[nodiscard]] double slowest(double seconds) const { return combine(seconds, ReduceOp::max); }
  [[nodiscard]] std::size_t total(std::size_t count) const {
    return static_cast<std::size_t>(combine(static_cast<std::int64_t>(count), ReduceOp::sum));
  }

 private:
  template <class T>
  [[nodiscard]] T combine(T value, ReduceOp op) const {
    std::array<T, 1> values = {value};
    all_reduce(group_, values, values, op);
    return values[0];
  }

  Group group_;
};

}  // namespace symmem::cli
