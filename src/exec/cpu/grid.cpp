#include "exec/cpu/grid.hpp"

#include <algorithm>
#include <exception>
#include <list>
#include <utility>

#include "bootstrap/yielder.hpp"
#include "exec/cpu/cpu_machine.hpp"
#include "exec/cpu/fiber.hpp"
#include "exec/thresholds.hpp"
#include "support/errors.hpp"
#include "support/float_mode.hpp"

namespace symmem::detail {

/// One thread's part in a grid: a block on its own stack, and any that it has adopted.
class Grid::Worker final : private Yielder {
 public:
  explicit Worker(Grid& grid) noexcept
      : grid_(grid),
        call_(grid.call_),
        outer_(std::exchange(current, static_cast<Yielder*>(this))) {
    call_.watch.spins = grid.spins_;
  }
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker() { current = outer_; }

  void run(int block) {
    run_if_unclaimed(block, Interruptible::yes);
    while (!adopted_.empty()) rest(resume_adopted(kAlways));
  }

  /// An interruption reaches only the calling thread, so that stays until every block has ended.
  void await(int block) {
    const device::ThisBlock thread;
    std::uint32_t spins = call_.watch.spins;
    for (std::uint64_t start = 0; grid_.state_of(block) == State::running;) {
      if (spins > 0) {
        --spins;
        thread.pause();
        continue;
      }
      const std::uint64_t now = thread.now_ns();
      if (start == 0) start = now;
      rest(now - start);
    }
  }

 private:
  /// Longer than a sleeping thread takes to wake: a block that is adopted stays here to its end.
  static constexpr std::uint64_t kPatienceNs = 1'000'000;

  void run_if_unclaimed(int block, Interruptible interruptible) {
    if (!grid_.claim(block)) return;
    const CpuMachine machine(grid_.kernels_, call_, grid_.cold_stores_,
                             {block, grid_.blocks_, interruptible});
    const State end = !grid_.protocol_.run_on_cpu(machine, call_, grid_.remote_) ? State::failed
                      : machine.has_fallen_back()                                ? State::fell_back
                                                                                 : State::done;
    // Release: pairs with state_of().
    machine.store_release(&grid_.states_[block].state, static_cast<std::uint32_t>(end));
  }

  void yield(std::uint64_t waited_ns) override {
    if (waited_ns >= kPatienceNs || !grid_.has_threads_) adopt_the_rest();
    rest(resume_adopted(waited_ns));
  }

  void adopt_the_rest() {
    for (int block = 0; block < grid_.blocks_; ++block) {
      if (grid_.state_of(block) != State::unclaimed) continue;
      try {
        // An interruption's check runs foreign code, which may not expect another stack.
        adopted_.emplace_back([this, block] { run_if_unclaimed(block, Interruptible::no); });
      } catch (const std::exception&) {
        return;  // No memory for a stack. The next poll tries again, until the deadline.
      }
      // A block that spins would hold up the others.
      call_.watch.spins = 0;
    }
  }

  /// Gives the shortest of the blocks' waits.
  std::uint64_t resume_adopted(std::uint64_t waited_ns) {
    for (auto fiber = adopted_.begin(); fiber != adopted_.end();) {
      const std::optional<std::uint64_t> waited = fiber->resume();
      waited_ns = std::min(waited_ns, waited.value_or(0));
      fiber = waited ? std::next(fiber) : adopted_.erase(fiber);
    }
    return waited_ns;
  }

  void rest(std::uint64_t waited_ns) {
    current = outer_;
    CpuWaiter(call_.watch).rest(waited_ns);
    current = this;
  }

  Grid& grid_;
  Call call_;
  Yielder* outer_;
  std::list<Fiber> adopted_;
  DefaultFloatMode float_mode_;
};

// NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): see Block.
Grid::Grid(const Protocol& protocol, const Call& call, const Remote& remote, int blocks,
           const simd::Kernels& kernels, simd::Stores cold_stores, std::uint32_t spins) noexcept
    : protocol_(protocol),
      call_(call),
      remote_(remote),
      kernels_(kernels),
      caller_(this_context()),
      blocks_(blocks),
      spins_(spins),
      cold_stores_(cold_stores) {
  std::fill_n(states_.begin(), blocks, Block{static_cast<std::uint32_t>(State::unclaimed)});
}

std::optional<Algorithm> Grid::run(const CpuThreads* threads) {
  if (threads != nullptr) {
    has_threads_ = true;
    try {
      threads->parallel_for(blocks_, [this](int block) { run_task(block); });
    } catch (const std::exception& error) {
      fail(ErrorCode::system, "its parallel_for threw: ", error.what());
    } catch (...) {
      fail(ErrorCode::system, "its parallel_for threw");
    }
    has_threads_ = false;
  }
  const auto any_is = [&](State state) {
    for (int block = 0; block < blocks_; ++block) {
      if (state_of(block) == state) return true;
    }
    return false;
  };
  if (any_is(State::unclaimed) || any_is(State::running)) finish();
  if (any_is(State::failed)) {
    // Another thread may have withdrawn its flag, which must precede the caller's next writes.
    device::ThisBlock{}.fence();
    return std::nullopt;
  }
  return any_is(State::fell_back) ? call_.common.algorithm : call_.algorithm;
}

Grid::State Grid::state_of(int block) const noexcept {
  // Acquire: the call's results are the caller's once it has seen every block end.
  return static_cast<State>(device::ThisBlock{}.load_acquire(&states_[block].state));
}

bool Grid::claim(int block) noexcept {
  return device::ThisBlock{}.replace_acquire(&states_[block].state,
                                             static_cast<std::uint32_t>(State::unclaimed),
                                             static_cast<std::uint32_t>(State::running));
}

void Grid::run_task(int block) noexcept {
  if (block < 0 || block >= blocks_) return;
  Worker(*this).run(block);
  if (this_context() == caller_) finish();
}

void Grid::finish() noexcept {
  Worker worker(*this);
  for (int block = 0; block < blocks_; ++block) {
    if (state_of(block) == State::unclaimed) worker.run(block);
  }
  for (int block = 0; block < blocks_; ++block) worker.await(block);
}

}  // namespace symmem::detail
