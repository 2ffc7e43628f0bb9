#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "cli/bench/operations.hpp"
#include "cli/host_group.hpp"
#include "cli/requests.hpp"
#include "selftest/rank_context.hpp"
#include "selftest/reference.hpp"

namespace symmem::cli {

/// One rank's operands for one size of a benchmark, and what they must hold.
class Workload {
 public:
  /// As in nccl-tests, `bytes` is the size of the larger operand, rounded down to equal parts; and
  /// in place, the smaller operand is this rank's part of the larger.
  Workload(const BenchRequest& request, const selftest::RankContext& context, std::size_t bytes,
           std::byte* input, std::byte* output,
           selftest::Values values = selftest::Values::ordinary);

  [[nodiscard]] std::size_t bytes() const;
  /// Empty on a rank that sends nothing.
  [[nodiscard]] std::span<std::byte> input() const;
  [[nodiscard]] Operands operands() const;

  /// Spoils the output and writes a known input.
  void prepare() const;
  /// Elements of the output that are not what one call after prepare() must leave.
  [[nodiscard]] std::size_t count_wrong() const;
  /// Both of those, around the call. Only this is collective.
  [[nodiscard]] std::size_t check(const HostGroup& host_group,
                                  const std::function<void()>& call) const;

 private:
  [[nodiscard]] bool is_left_to_root(Root task) const;
  [[nodiscard]] int count(Parts parts) const;
  [[nodiscard]] std::span<std::byte> part_of(std::span<std::byte> operand, int part) const;
  [[nodiscard]] selftest::Inputs pattern_of(int part) const;

  const BenchRequest& request_;
  const selftest::RankContext& context_;
  selftest::Values values_;
  std::size_t part_bytes_ = 0;
  std::span<std::byte> input_;
  std::span<std::byte> output_;
};

}  // namespace symmem::cli
