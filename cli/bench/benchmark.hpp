#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include <symmem/group.hpp>

#include "cli/bench/graph_timer.hpp"
#include "cli/bench/late_timer.hpp"
#include "cli/bench/operations.hpp"
#include "cli/host_group.hpp"
#include "cli/ranks.hpp"
#include "cli/reports.hpp"
#include "cli/requests.hpp"
#include "selftest/rank_context.hpp"

namespace symmem::cli {

/// One rank's share of a benchmark. Constructing it and measuring are collective.
class Benchmark {
 public:
  Benchmark(const BenchRequest& request, const Placement& placement, const Group& group,
            const HostGroup& host_group);

  /// Times the operation at this size, then checks one more call. The request may differ from the
  /// constructor's in its operation.
  [[nodiscard]] Measurement measure(const BenchRequest& request, std::size_t bytes);
  /// In 10^9 bytes a second: plain copies from each rank to the next, all at once. Nothing unless
  /// the ranks map each other's buffers.
  [[nodiscard]] std::optional<double> measure_link(const BenchRequest& request);

  /// Wrong elements so far in this rank's own outputs.
  [[nodiscard]] std::size_t wrong_here() const { return wrong_here_; }

 private:
  [[nodiscard]] std::byte* allocate(Buffers kind, std::size_t bytes);
  /// In seconds.
  [[nodiscard]] double time_device_copy(std::size_t bytes);

  const Placement& placement_;
  const Group& group_;
  const HostGroup& host_group_;
  selftest::RankContext context_;
  std::vector<Window<std::byte>> windows_;
  std::byte* first_ = nullptr;
  /// The output, unless the call is in place; and where the device copy goes.
  std::byte* second_ = nullptr;
  std::optional<GraphTimer> graph_timer_;
  std::optional<LateTimer> late_timer_;
  std::size_t wrong_here_ = 0;
};

}  // namespace symmem::cli
