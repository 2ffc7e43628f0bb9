#pragma once

#include <cstddef>
#include <vector>

#include <symmem/norm.hpp>

#include "cli/bench/workload.hpp"

namespace symmem::cli {

/// The fused norm with a residual, as a transformer's layer calls it. In place, the residual is
/// overwritten too.
class NormWorkload final : public Workload {
 public:
  explicit NormWorkload(const Trial& trial);

  [[nodiscard]] const RmsNorm& norm() const { return norm_; }

  void prepare() const override;
  Ran call() const override;
  [[nodiscard]] std::size_t count_wrong() const override;

 private:
  ArrayRef input_;
  ArrayRef output_;
  ArrayRef residual_;
  RmsNorm norm_;
  // The first few rows of each operand, which the others repeat.
  std::vector<std::byte> input_rows_;
  std::vector<std::byte> residual_rows_;
  std::vector<std::byte> expected_sums_;
  std::vector<double> expected_outputs_;
};

}  // namespace symmem::cli
