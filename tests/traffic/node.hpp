#pragma once

#include <condition_variable>
#include <cstddef>
#include <deque>
#include <mutex>
#include <vector>

#include "exec/cpu/fiber.hpp"
#include "fakes/control.hpp"
#include "traffic/links.hpp"

namespace symmem::traffic {

struct Counts {
  std::size_t busiest_link_bytes;
  /// The time at which the last kernel ended.
  int crossings;
};

/// Runs all ranks' blocks as fibers of one thread. Time moves on only when every block waits, so
/// the counts depend on no schedule.
class Node {
 public:
  explicit Node(int ranks) : ranks_(ranks) {}

  /// Runs the kernels that the ranks launch, until all have left.
  Counts count();
  /// On a rank's stream. Returns when the kernel has ended.
  void run(const fake::ProtocolLaunch& kernel);
  /// Says that the rank has no more kernels for this count, and returns when that is over.
  void leave(int rank);

 private:
  struct Rank {
    const fake::ProtocolLaunch* kernel = nullptr;
    bool has_left = false;
    int running_blocks = 0;
    /// See Machine::across_row().
    std::vector<std::vector<float>> row_sums = {};
  };

  struct Block {
    explicit Block(Node& node) : fiber([this, &node] { node.run_block(*this); }) {}

    int rank = 0;
    int number = 0;
    int answered = 0;
    bool is_running = false;
    detail::Fiber fiber;
  };

  /// Waits until every rank runs a kernel or has left. False if all have left.
  bool start_kernels();
  void run_block(Block& block);
  void take_turns();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Rank> ranks_;
  std::deque<Block> blocks_;
};

}  // namespace symmem::traffic
