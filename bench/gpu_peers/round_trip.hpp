#pragma once

#include <cstddef>
#include <vector>

#include <symmem/experts.hpp>

#include "bench/gpu_peers/peers.hpp"
#include "cli/bench/workload.hpp"

namespace symmem::bench {

/// Dispatch by rank and combine, with the expert ids and weights, to experts chosen at random. As
/// in FlashInfer, the tokens arrive in the exchange's own buffers.
class RoundTripWorkload final : public cli::Workload {
 public:
  explicit RoundTripWorkload(const cli::Trial& trial);

  [[nodiscard]] const peers::RoundTrip& job() const { return job_; }

  void prepare() const override;
  /// With experts that copy their rows.
  cli::Ran call() const override;
  [[nodiscard]] std::size_t count_wrong() const override;

  /// The two halves of call(), which are what is timed.
  void dispatch() const;
  void combine() const;

 private:
  peers::RoundTrip job_;
  std::vector<std::byte> tokens_;
  std::vector<std::byte> expected_;
  ExpertExchange exchange_;
  ExpertPayload payload_;
  Routing routing_;
  MatrixRef results_;
  MatrixRef output_;
};

}  // namespace symmem::bench
