#pragma once

#include <array>
#include <cstddef>
#include <vector>

#include "exec/program.hpp"
#include "protocol/call.hpp"
#include "runtime/cuda/gpu.hpp"

namespace symmem::detail {

struct Kernel {
  cu::Function function = nullptr;
  int threads = 0;
  int blocks_per_cluster = 1;
};

/// The library's kernels on one GPU. All are loaded at once: loading one later could wait for a
/// running kernel, which may be waiting for it.
class KernelSet {
 public:
  /// Loads them on first use, for the life of the process. Needs the GPU's context to be current.
  static const KernelSet& of(const cu::Gpu& gpu);

  [[nodiscard]] Kernel protocol(const Protocol& protocol, const Call& call) const noexcept;
  [[nodiscard]] Kernel pad_operation() const noexcept { return pad_operation_; }
  [[nodiscard]] Kernel count_rejection() const noexcept { return count_rejection_; }

  /// Whether a launch may overlap the end of the kernel before it, and may form clusters.
  [[nodiscard]] bool has_sm90_launches() const noexcept { return has_sm90_launches_; }

 private:
  struct Variants {
    /// By DataType; null where there is none.
    std::array<Kernel, kTypeCount> sums;
    Kernel any;
  };

  explicit KernelSet(const cu::Gpu& gpu);

  /// By Protocol::index.
  std::vector<Variants> protocols_;
  Kernel pad_operation_;
  Kernel count_rejection_;
  bool has_sm90_launches_ = false;
};

}  // namespace symmem::detail
