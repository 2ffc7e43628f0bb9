#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include <symmem/group.hpp>

#include "cli/bench/graph_timer.hpp"
#include "cli/host_group.hpp"
#include "cli/requests.hpp"
#include "cli/tune/crossovers.hpp"
#include "selftest/rank_context.hpp"

namespace symmem::cli {

/// A call that several algorithms can make.
struct Candidates {
  enum class Call : std::uint8_t { all_reduce, norm };

  Call call;
  Buffers input;
  Buffers output;
  std::vector<Algorithm> algorithms;
};

/// One rank's share of timing algorithms in turns, by the rules of `symmem bench`. Constructing it
/// and running are collective, and all ranks get the same times.
class AlgorithmTimer {
 public:
  static constexpr std::size_t kLargestSize = std::size_t{8} << 20;

  AlgorithmTimer(const Placement& placement, const Group& group, const HostGroup& host_group);

  /// Checks each algorithm's result at the sample's size, then adds rounds to the sample. Throws on
  /// all ranks if a result is wrong on any.
  void run(const Candidates& candidates, Sample& sample);

 private:
  /// Collective; gives the slowest rank's seconds for one call.
  using Stopwatch = std::function<double()>;

  /// One operand's memory, of each kind.
  struct Memory {
    Buffer<std::byte> symmetric;
    std::byte* ordinary = nullptr;

    [[nodiscard]] std::byte* of(Buffers kind) const {
      return kind == Buffers::symmetric ? symmetric.data() : ordinary;
    }
  };

  [[nodiscard]] Memory allocate();
  [[nodiscard]] Stopwatch prepare(const std::function<void()>& call, std::span<std::byte> input);

  const Group& group_;
  const HostGroup& host_group_;
  selftest::RankContext context_;
  Memory input_;
  Memory output_;
  std::byte* normalized_;
  std::byte* weight_;
  std::optional<GraphTimer> graph_timer_;
};

}  // namespace symmem::cli
