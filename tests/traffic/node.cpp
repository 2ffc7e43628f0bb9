#include "traffic/node.hpp"

#include <algorithm>

#include "support/errors.hpp"
#include "traffic/machine.hpp"

namespace symmem::traffic {

void Node::run(const fake::ProtocolLaunch& kernel) {
  std::unique_lock lock(mutex_);
  Rank& rank = ranks_.at(kernel.device);
  rank.kernel = &kernel;
  changed_.notify_all();
  changed_.wait(lock, [&] { return rank.kernel == nullptr; });
}

void Node::leave(int rank) {
  std::unique_lock lock(mutex_);
  ranks_[rank].has_left = true;
  changed_.notify_all();
  changed_.wait(lock, [&] { return !ranks_[rank].has_left; });
}

Counts Node::count() {
  links.reset(static_cast<int>(ranks_.size()));
  while (start_kernels()) {
    take_turns();
    if (!links.take_news() && !links.pass_time()) {
      detail::fail(ErrorCode::timeout, "deadlock: all blocks wait, and nothing is on its way");
    }
  }
  const Counts counts{links.busiest_link_bytes(), links.now()};
  links.pass_time();
  const std::scoped_lock lock(mutex_);
  for (Rank& rank : ranks_) rank.has_left = false;
  changed_.notify_all();
  return counts;
}

bool Node::start_kernels() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] {
    return std::ranges::all_of(
        ranks_, [](const Rank& rank) { return rank.kernel != nullptr || rank.has_left; });
  });
  std::size_t idle = 0;
  for (Rank& rank : ranks_) {
    if (rank.kernel == nullptr || rank.running_blocks != 0) continue;
    rank.row_sums.assign(2 * static_cast<std::size_t>(rank.kernel->blocks), {});
    for (; rank.running_blocks < rank.kernel->blocks; ++rank.running_blocks) {
      while (idle < blocks_.size() && blocks_[idle].is_running) ++idle;
      Block& block = idle < blocks_.size() ? blocks_[idle] : blocks_.emplace_back(*this);
      block.rank = rank.kernel->device;
      block.number = rank.running_blocks;
      block.answered = 0;
      block.is_running = true;
    }
  }
  return !std::ranges::all_of(ranks_, &Rank::has_left);
}

void Node::take_turns() {
  for (Block& block : blocks_) {
    if (!block.is_running) continue;
    links.switch_to(block.rank, &block.answered);
    if (block.fiber.resume()) continue;
    block.is_running = false;
    links.note_news();
    Rank& rank = ranks_[block.rank];
    if (--rank.running_blocks != 0) continue;
    const std::scoped_lock lock(mutex_);
    rank.kernel = nullptr;
    changed_.notify_all();
  }
}

void Node::run_block(Block& block) {
  Rank& rank = ranks_[block.rank];
  detail::KernelArguments arguments = *rank.kernel->arguments;
  // Spinning would keep the thread from the blocks that are waited for.
  arguments.call.watch.spins = 0;
  // A failure is in the group's health, as on a GPU.
  run_protocol(rank.kernel->protocol, Machine(block.number, rank.kernel->blocks, rank.row_sums),
               arguments);
  links.await_answers();
}

}  // namespace symmem::traffic
