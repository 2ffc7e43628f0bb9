#pragma once

#include <cstddef>
#include <deque>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include <symmem/window.hpp>

#include "bench/gpu_peers/peers.hpp"
#include "cli/bench/graph_timer.hpp"
#include "cli/bench/workload.hpp"

namespace symmem::bench {

/// One rank's share of timing our call and the peers' in turns, at one size. All is collective.
class Race {
 public:
  Race(selftest::RankContext& context, const cli::HostGroup& host_group, int sharers);
  Race(const Race&) = delete;

  [[nodiscard]] const peers::Rank& rank() const { return rank_; }

  /// Holds `contents` and then zeros, and lives as long as the race.
  [[nodiscard]] Window<std::byte> make_window(std::size_t bytes,
                                              const std::vector<std::byte>& contents = {});

  /// Operands of bfloat16 whose sums are exact, since the peers add in other orders and widths.
  [[nodiscard]] cli::Trial make_trial(const char* operation, int tokens, int hidden,
                                      std::byte* input, std::byte* output);

  /// Ours comes first. The workload checks what the variant leaves, and must outlive run().
  void enter(const std::string& library, const peers::Variant& variant,
             const cli::Workload& workload);

  /// Checks and times every entrant. Ours gives the keys of `symmem bench`, and the others `peers`.
  [[nodiscard]] nlohmann::ordered_json run(cli::GraphTimer& timer) const;

 private:
  struct Entrant {
    std::string library;
    peers::Variant variant;
    const cli::Workload* workload;
  };

  [[nodiscard]] peers::Addresses allocate(std::size_t bytes,
                                          const std::vector<std::byte>& contents);

  selftest::RankContext& context_;
  const cli::HostGroup& host_group_;
  peers::Rank rank_;
  std::vector<Window<std::byte>> windows_;
  std::deque<cli::BenchRequest> requests_;
  std::vector<Entrant> entrants_;
};

}  // namespace symmem::bench
