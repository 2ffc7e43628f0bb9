// Each rank of a schedule: a caller that follows the script, its kernels' threads, and a monitor.

#include "simulator/job.hpp"

#include <algorithm>
#include <utility>

#include "exec/program.hpp"
#include "protocol/common.hpp"
#include "simulator/machine.hpp"
#include "simulator/script.hpp"
#include "support/errors.hpp"

namespace symmem::sim {
namespace {

namespace protocols = detail::protocols;
using device::detail::FaultSlot;
using device::detail::Health;

struct Rank {
  const Launch* launch = nullptr;
  /// The launch's threads that have yet to return, and those that returned false.
  Threads running = 0;
  Threads refused = 0;
  int timeout_odds = 0;
  int step = 0;
  bool has_failed = false;
};

struct Job {
  Shape shape;
  std::vector<Step> script;
  std::array<Rank, kMostRanks> ranks;
  // What the ranks' sockets tell each other.
  std::uint32_t gone;
  bool has_announced_failure;
  Tally* tally;
};

Job job;

int own_rank() {
  return scheduler.rank_of(scheduler.current());
}

/// A rank's first thread is its monitor. The second is its caller, and the first of every grid.
int monitor_of(int rank) {
  return std::countr_zero(scheduler.threads_of(rank));
}
int caller_of(int rank) {
  return monitor_of(rank) + 1;
}

/// A grid has at most this many threads. On the CPU a block is one thread.
int grid_threads(const Shape& shape) {
  return shape.on_gpu ? shape.most_blocks * shape.threads : std::max(shape.most_blocks, 2);
}

void wake_monitors() {
  for (int rank = 0; rank < job.shape.ranks; ++rank) scheduler.wake(threads_from(monitor_of(rank)));
}

void announce_failure() {
  if (!std::exchange(job.has_announced_failure, true)) wake_monitors();
}

void leave(int rank) {
  job.gone |= 1U << rank;
  wake_monitors();
  scheduler.end(scheduler.threads_of(rank));
}

void kill_rank() {
  const int victim = scheduler.random.below(job.shape.ranks);
  if ((job.gone >> victim & 1) != 0) return;
  ++job.tally->kills;
  has_trouble = true;
  announce_failure();
  leave(victim);
}

bool read_fault(FaultSlot& slot) {
  if (memory.load(&slot.written, sizeof(slot.written), Order::acquire) == 0) return false;
  memory.note_read(&slot.fault, sizeof(slot.fault));
  return true;
}

/// What Supervisor::tick() and Supervisor::take_expiry() do.
void run_monitor() {
  Health& health = *address<Health>(own_rank(), kHealthAt);
  const auto release = [](std::uint32_t& word, std::uint32_t value) {
    memory.store(&word, sizeof(word), value, Order::release);
  };
  bool is_stopped = false;
  for (std::uint32_t gone = 0;; scheduler.sleep()) {
    if (read_fault(health.expired_signal)) release(health.expired_signal.written, 0);
    if (read_fault(health.fatal)) announce_failure();
    if (job.has_announced_failure && !std::exchange(is_stopped, true)) release(health.stopped, 1);
    if (gone == job.gone) continue;
    gone = job.gone;
    for_each_thread(gone, [](int rank) { memory.hear_from(caller_of(rank)); });
    release(health.gone[0], gone);
  }
}

void run_grid_thread() {
  Rank& rank = job.ranks[own_rank()];
  Launch launch = *rank.launch;
  const int index = scheduler.current() - caller_of(own_rank());
  const int threads = job.shape.threads;
  const bool sends_packets = launch.kernel == Kernel::protocol &&
                             launch.protocol->name.ends_with("_packet") &&
                             launch.protocol->name != "norm_packet";
  const int listeners = threads > 1 && sends_packets ? 1 : 0;
  if (job.shape.on_gpu) launch.call.watch.spins = (own_rank() + rank.step) % 2;
  const Place place{.thread = index % threads,
                    .threads = threads,
                    .workers = threads - listeners,
                    .block = index / threads,
                    .blocks = launch.blocks,
                    .world_size = job.shape.ranks,
                    .timeout_odds = launch.kernel == Kernel::expire ? 1 : rank.timeout_odds,
                    .marks_sums = job.shape.marks_sums,
                    .has_native_atomics = job.shape.has_native_atomics};
  const Threads self = threads_from(scheduler.current());
  if (!run_kernel(job.shape.on_gpu, launch, place)) rank.refused |= self;
  rank.running &= ~self;
  if (rank.running == 0) scheduler.wake(threads_from(caller_of(own_rank())));
}

/// A failure must have a cause and a report. A block's threads must agree on it, unless each waits
/// for packets of its own.
void check_failure(const Rank& rank) {
  const int own = own_rank();
  if (!has_trouble) scheduler.fail("rank %d failed for no reason", own);
  const Health& health = *address<Health>(own, kHealthAt);
  if (memory.unchecked(&health.fatal.written) == 0 &&
      memory.unchecked(&health.expired_signal.fault.status) == device::detail::Status::ok) {
    scheduler.fail("rank %d failed without a report", own);
  }
  const bool may_use_packets =
      rank.launch->call.common.algorithm == Algorithm::packet && rank.launch->call.bytes != 0;
  for (int block = 0; block < rank.launch->blocks && !may_use_packets; ++block) {
    const Threads all = threads_from(caller_of(own) + block * job.shape.threads, job.shape.threads);
    if ((rank.refused & all) != 0 && (rank.refused & all) != all) {
      scheduler.fail("the threads of rank %d's block %d disagree on whether it failed", own, block);
    }
  }
}

/// The start and the end of a kernel are fences.
bool run_launch(Rank& rank, const Launch& launch) {
  const Threads others =
      threads_from(scheduler.current() + 1, launch.blocks * job.shape.threads - 1);
  rank.launch = &launch;
  rank.running = others | threads_from(scheduler.current());
  rank.refused = 0;
  if (job.shape.on_gpu) memory.fence();
  memory.fork(others);
  for_each_thread(others, [](int thread) { scheduler.spawn(thread, run_grid_thread); });
  run_grid_thread();
  while (rank.running != 0) scheduler.sleep();
  memory.join(others);
  // As Grid::run() does, after a failure on several threads.
  if (job.shape.on_gpu || (rank.refused != 0 && launch.blocks > 1)) memory.fence();
  if (rank.refused != 0) {
    check_failure(rank);
  } else if (launch.kernel == Kernel::protocol) {
    ++job.tally->launches.at(launch.protocol->index);
  }
  return rank.refused == 0;
}

void write_operand(const Contents& operand, bool as_garbage) {
  scheduler.step();
  memory.note_write(operand.at, operand.bytes.size());
  if (as_garbage) {
    std::fill_n(operand.at, operand.bytes.size(), std::byte{0x4B});
  } else {
    std::ranges::copy(operand.bytes, operand.at);
  }
}

void expect(const Contents& contents, const char* fault) {
  scheduler.step();
  memory.note_read(contents.at, contents.bytes.size());
  // The simulated sums leave a NaN's sign as it comes.
  const auto* expected = reinterpret_cast<const std::uint32_t*>(contents.bytes.data());
  const auto is_same = [](std::uint32_t a, std::uint32_t b) {
    return a == b || (a == ~0U && b == a >> 1);
  };
  const std::size_t count = contents.bytes.size() / sizeof(float);
  if (std::equal(expected, expected + count, reinterpret_cast<const std::uint32_t*>(contents.at),
                 is_same)) {
    return;
  }
  scheduler.fail("%s: on rank %d", fault, own_rank());
}

/// The host does not wait for a GPU, so there the rest of the script is already queued when a call
/// fails, and runs on garbage.
void take_turn(Rank& rank, const Step& step) {
  const Turn& turn = step.turns[own_rank()];
  const bool had_failed = rank.has_failed;
  has_trouble |= step.must_fail;
  for (const Contents& operand : turn.operands) write_operand(operand, rank.has_failed);
  for (const Launch& launch : turn.launches) {
    if (rank.has_failed && !job.shape.on_gpu) break;
    // The probe is made while a group forms, and is never queued behind a failure.
    if (rank.has_failed && launch.protocol == &protocols::multicast_probe) continue;
    if (!run_launch(rank, launch) && !std::exchange(rank.has_failed, true)) {
      memory.abandon_operands(own_rank());
    }
  }
  if (rank.has_failed) {
    if (step.must_fail && !had_failed) {
      for (const Contents& operand : turn.operands) expect(operand, "a refused call wrote");
    }
    ++job.tally->failed_operations;
  } else {
    if (step.must_fail) scheduler.fail("rank %d passed a call that must fail", own_rank());
    for (const Contents& result : turn.results) expect(result, "wrong result");
    ++job.tally->exact_operations;
  }
  // A window has no protection from a rank that has failed.
  for (const Contents& operand : turn.operands) {
    if (position_of(operand.at) % kRankBytes >= kOperandsAt) write_operand(operand, true);
  }
}

void run_caller() {
  Rank& rank = job.ranks[own_rank()];
  for (const Step& step : job.script) {
    if (rank.has_failed && !job.shape.on_gpu) break;
    take_turn(rank, step);
    ++rank.step;
  }
  if (rank.has_failed) announce_failure();
  leave(own_rank());
}

Shape choose_shape(Random& random) {
  Shape shape{
      .on_gpu = random.one_in(2), .ranks = 0, .most_blocks = 1, .threads = 1, .finished_calls = 0};
  shape.marks_sums = !random.one_in(4);
  shape.has_links = shape.on_gpu && !random.one_in(4);
  shape.has_native_atomics = !shape.has_links || random.one_in(2);
  shape.has_one_stripe = random.one_in(3);
  do {
    shape.ranks = random.pick({2, 2, 2, 3, 3, 3, 4, kMostRanks});
    shape.most_blocks = random.pick({1, 1, 2, 2, 3});
    if (shape.on_gpu) shape.threads = random.pick({1, 1, 2, 2, 2, 2, 3, 3});
  } while (shape.ranks * (1 + grid_threads(shape)) > kMostThreads);
  // The mailbox's scrub, a packet's flag, and the lane's counters. Scrubs are slow to simulate.
  if (random.one_in(shape.on_gpu ? 16 : 8)) {
    shape.finished_calls =
        (std::uint64_t{1} << random.pick({30, 32, 48, 48})) - random.between(3, 4);
  }
  return shape;
}

/// Each slot's count is about to wrap, and its packets have the flag of the use after that.
void age_stripes(const Shape& shape, int rank) {
  const detail::LaneLayout lane = layout_for(shape);
  const detail::StripeLayout layout(shape.ranks, lane.fifo_depth, lane.fifo_half_bytes);
  for (std::uint32_t number = 0; number < lane.fifo_count; ++number) {
    const std::size_t stripe = kLaneAt + lane.fifos + layout.stripe(number);
    for (int peer = 0; peer < shape.ranks; ++peer) {
      auto* end = address<detail::StripeEnd>(rank, stripe + layout.end(peer));
      memory.unchecked(&end->sent.packets) = 0xFFFF'FFFF'FFFF;
    }
    for (std::size_t at = layout.packets(0, 0); at < layout.table(); at += sizeof(detail::Packet)) {
      memory.unchecked(address<detail::Packet>(rank, stripe + at)) =
          detail::Flagged{0x10001}.pack({});
    }
  }
}

/// Leaves the counters and flags as the shape's finished calls would have.
void age_lane(const Shape& shape, int rank) {
  const std::uint64_t count = shape.finished_calls << detail::kCallShift;
  auto* header = address<detail::LaneHeader>(rank, kLaneAt);
  for (std::uint64_t* counter : {&header->finished, &header->started, &header->messages_finished,
                                 &header->messages_started}) {
    memory.unchecked(counter) = count;
  }
  const detail::LaneLayout layout = layout_for(shape);
  auto* flags = address<std::uint64_t>(rank, kLaneAt + layout.flags);
  for (std::size_t flag = 0; flag < (layout.fifos - layout.flags) / sizeof(*flags); ++flag) {
    memory.unchecked(flags + flag) = count;
  }
  if (!shape.on_gpu) return;
  // The worst that a scrub must remove: packets with the flags of the two calls after it.
  const auto wrap = static_cast<std::uint32_t>(detail::round_up(shape.finished_calls, 8));
  const std::size_t flagged = detail::LLMailbox::half_bytes(shape.ranks, layout.payload_bytes) -
                              detail::LLMailbox::area_bytes(shape.ranks, layout.payload_bytes);
  for (std::uint32_t half = 0; half < 2; ++half) {
    auto* packets = address<detail::Packet>(
        rank, kLaneAt + detail::LaneLayout::kMailbox + half * layout.mailbox_half_bytes);
    for (std::size_t slot = 0; slot < flagged / sizeof(detail::Packet); ++slot) {
      memory.unchecked(packets + slot) = detail::Flagged{wrap + half}.pack({});
    }
  }
}

/// A later call would take what is left in a marked slot for its own.
bool has_full_slots(const Shape& shape, int rank) {
  const detail::LaneLayout layout = layout_for(shape);
  const std::size_t bytes = detail::LLMailbox::area_bytes(shape.ranks, layout.payload_bytes);
  for (std::size_t halves = 1; halves <= 2; ++halves) {
    const std::size_t end = detail::LaneLayout::kMailbox + halves * layout.mailbox_half_bytes;
    for (std::size_t at = end - bytes; at < end; at += sizeof(std::uint64_t)) {
      if (memory.unchecked(address<std::uint64_t>(rank, kLaneAt + at)) != 0) return true;
    }
  }
  return false;
}

std::string describe(const char* fault) {
  const Shape& shape = job.shape;
  std::string text =
      detail::concat(fault, "\n  on the ", shape.on_gpu ? "GPU" : "CPU", " with ", shape.ranks,
                     " ranks, up to ", shape.most_blocks, " blocks of ", shape.threads,
                     " threads, after ", shape.finished_calls, " calls");
  for (int index = 0; index < std::ssize(job.script); ++index) {
    const Step& step = job.script[index];
    text += detail::concat("\n  ", step.name);
    for (const Launch& launch : step.turns[0].launches) {
      text += detail::concat(", ", to_string(launch.call.algorithm), " on ", launch.blocks);
    }
    for (int rank = 0; rank < shape.ranks; ++rank) {
      if (job.ranks[rank].step == index) text += detail::concat(" <- rank ", rank);
    }
  }
  return text;
}

}  // namespace

std::optional<std::string> run_schedule(std::uint64_t seed, Tally& tally) {
  Random random(Random(seed).next());
  job = {};
  job.tally = &tally;
  job.shape = choose_shape(random);
  job.script = write_script(job.shape, random);
  const Shape& shape = job.shape;
  tally.on_gpu += shape.on_gpu ? 1 : 0;
  tally.near_wrap += shape.finished_calls != 0 ? 1 : 0;

  has_trouble = false;
  scheduler.reset(random.next(), shape.ranks, 1 + grid_threads(shape));
  memory.reset(shape.on_gpu, random.pick({0, 20, 50, 80}));
  ThreadMachine::reset();
  // Where a barrier's flag wraps, it is giving up that can go wrong.
  if (random.one_in(shape.finished_calls >> 47 != 0 ? 2 : 3)) {
    job.ranks[random.below(shape.ranks)].timeout_odds = random.pick({2, 4, 8});
  } else if (random.one_in(8)) {
    for (Rank& rank : job.ranks) rank.timeout_odds = 16;
  }
  if (random.one_in(6)) {
    scheduler.set_alarm(random.below(shape.ranks * (shape.on_gpu ? 1500 : 300)), kill_rank);
  }
  // Prompt news of a failure stops the very stragglers that are worth watching.
  const bool has_slow_news = random.one_in(2);
  for (int rank = 0; rank < shape.ranks; ++rank) {
    for (int entry = 0; entry < 3 * shape.ranks; ++entry) {
      memory.unchecked(address<std::uint64_t>(rank, kSegmentsAt) + entry) =
          reinterpret_cast<std::uintptr_t>(address(entry % shape.ranks, 0));
    }
    if (shape.finished_calls != 0) age_lane(shape, rank);
    if (shape.on_gpu && seed % 4 == 0) age_stripes(shape, rank);
    scheduler.spawn(monitor_of(rank), run_monitor);
    if (has_slow_news) scheduler.put_last(monitor_of(rank));
    scheduler.spawn(caller_of(rank), run_caller);
  }
  const char* fault = scheduler.run();
  for (int rank = 0; rank < shape.ranks && fault == nullptr; ++rank) {
    if (shape.on_gpu && !has_trouble && has_full_slots(shape, rank)) fault = "a slot is left full";
  }
  return fault == nullptr ? std::nullopt : std::optional(describe(fault));
}

}  // namespace symmem::sim
