#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include <symmem/cpu_threads.hpp>

#include "exec/cpu/simd/kernels.hpp"
#include "exec/limits.hpp"
#include "exec/program.hpp"
#include "protocol/call.hpp"

namespace symmem::detail {

/// The blocks of one call on the CPU, each a task of a parallel-for.
///
/// Blocks wait for each other, but a parallel-for may run its tasks in turn, and on each rank in
/// another order. So a block goes to the first thread that claims it, and a thread whose block has
/// stalled claims all that are left, and runs them on fibers while it waits.
class Grid {
 public:
  Grid(const Protocol& protocol, const Call& call, const Remote& remote, int blocks,
       const simd::Kernels& kernels, simd::Stores cold_stores, std::uint32_t spins) noexcept;

  /// As Executor::run(). Without `threads`, the calling thread runs all blocks.
  [[nodiscard]] std::optional<Algorithm> run(const CpuThreads* threads);

 private:
  class Worker;

  enum class State : std::uint8_t { unclaimed, running, done, fell_back, failed };

  struct alignas(kLinePair) Block {
    /// Accessed atomically. Only the call's blocks are initialised.
    std::uint32_t state;
  };

  [[nodiscard]] State state_of(int block) const noexcept;
  [[nodiscard]] bool claim(int block) noexcept;
  void run_task(int block) noexcept;
  void finish() noexcept;

  const Protocol& protocol_;
  const Call& call_;
  Remote remote_;
  const simd::Kernels& kernels_;
  const void* caller_;
  int blocks_;
  std::uint32_t spins_;
  simd::Stores cold_stores_;
  bool has_threads_ = false;
  std::array<Block, kMostCpuThreads> states_;
};

}  // namespace symmem::detail
