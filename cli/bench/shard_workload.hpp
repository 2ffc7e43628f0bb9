#pragma once

#include <cstddef>
#include <span>

#include "cli/bench/operations.hpp"
#include "cli/bench/workload.hpp"

namespace symmem::cli {

/// The workload of a collective that moves or reduces equal parts, as its Operation describes them.
/// As in nccl-tests, the size is that of the larger operand, rounded down to equal parts; and in
/// place, the smaller operand is this rank's part of the larger.
class ShardWorkload final : public Workload {
 public:
  explicit ShardWorkload(const Trial& trial);

  [[nodiscard]] const Operands& operands() const { return operands_; }

  [[nodiscard]] std::size_t bytes() const override;
  [[nodiscard]] std::span<std::byte> input() const override;
  void prepare() const override;
  Ran call() const override { return request_.operation->call(context_.group(), operands_); }
  [[nodiscard]] std::size_t count_wrong() const override;

 private:
  [[nodiscard]] bool is_left_to_root(Root task) const;
  [[nodiscard]] int count(Parts parts) const;
  [[nodiscard]] std::span<std::byte> part_of(std::span<std::byte> operand, int part) const;
  [[nodiscard]] selftest::Inputs pattern_of(int part) const;

  const BenchRequest& request_;
  const selftest::RankContext& context_;
  std::size_t part_bytes_ = 0;
  std::span<std::byte> input_;
  std::span<std::byte> output_;
  Operands operands_ = {};
};

}  // namespace symmem::cli
