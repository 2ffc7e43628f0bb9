#include "group/suspension.hpp"

#include <algorithm>
#include <chrono>
#include <exception>
#include <numeric>
#include <utility>

#include "bootstrap/agreement.hpp"
#include "bootstrap/polling.hpp"
#include "group/group_state.hpp"
#include "support/errors.hpp"
#include "support/resources.hpp"
#include "support/text.hpp"

namespace symmem::detail {
namespace {

constexpr std::string_view kSuspend = "suspend";
/// All ranks have arrived by then, so a request that takes longer most likely has no partner.
constexpr std::chrono::seconds kTimeForRequests{1};

std::byte* start_of(std::span<std::byte> range) noexcept {
  return range.data();
}

/// Those of the sorted ranges that lie in the segment.
Ranges within(const Segment& segment, const Ranges& ranges) {
  return {std::ranges::lower_bound(ranges, segment.data(), {}, start_of),
          std::ranges::lower_bound(ranges, segment.data() + segment.size(), {}, start_of)};
}

Ranges all_of(const Segment& segment) {
  return {std::span(segment.data(), segment.size())};
}

/// Calls `action` on every part, also after it has thrown for one, and then throws the first.
template <class Parts, class Action>
void despite_errors(const Parts& parts, Action action) {
  std::exception_ptr first;
  for (const auto& part : parts) {
    try {
      action(part);
    } catch (const Error&) {
      if (!first) first = std::current_exception();
    }
  }
  if (first) std::rethrow_exception(first);
}

/// The kernel does not refuse too much; it kills a process instead.
void require_room_for_copies(Step& step, const Team& team, std::size_t bytes) {
  if (!team.spans_machines()) {
    const std::vector<std::size_t> needs = gather_values(step, bytes);
    bytes = std::reduce(needs.begin(), needs.end());
  }
  if (const std::size_t left = available_memory(); bytes > left) {
    fail(ErrorCode::out_of_memory, "the contents to keep need ", format_size(bytes),
         " of host memory, and ", format_size(left), " is available; free some, or discard them");
  }
}

}  // namespace

template <class Action>
void Suspension::Part::visit(Action action) const {
  if (scratch) return action(*scratch, 0);
  if (const auto segment = pooled.lock()) action(segment->residence, segment->used_bytes());
}

void Suspension::add(const std::shared_ptr<const Preserver>& preserver) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(preservers_, [](const auto& weak) { return weak.expired(); });
  preservers_.push_back(preserver);
}

// Three steps, since only the end of one is shared with the other hosts.
void Suspension::suspend(Contents contents, const Options& options) {
  const std::unique_lock one_call = take_turn(kSuspend);
  if (group_.supervisor->is_suspended()) return;
  const auto meet = [&](Step& step) {
    check_is_possible(contents);
    if (const auto& queued = group_.executor->queued()) group_.wait_for(*queued->foreground());
    // This step's letters must not overtake a replay's. A request may yet wait for a late host.
    if (group_.hosts && group_.executor->queued()) come_to_rest(step);
  };
  group_.set_up(kSuspend, options, meet, [] {});

  std::vector<Part> parts;
  const auto prepare = [&](Step& step) {
    if (const std::optional<int> busy = come_to_rest(step)) {
      throw Error(ErrorCode::unavailable,
                  concat("rank ", *busy, " has a request or another thread's call in flight; ",
                         "wait for it first"),
                  *busy);
    }
    parts = list_parts(step, contents);
    if (!group_.options.device.is_cuda()) return;
    std::size_t bytes = 0;
    for (const Part& part : parts) {
      for (const std::span<std::byte> range : part.terms.kept) bytes += range.size();
    }
    require_room_for_copies(step, *group_.team, bytes);
  };
  std::exception_ptr failure;
  // Only once the step has ended is it known that no peer uses this rank's memory.
  const auto commit = [&] {
    group_.supervisor->set_suspended(true);
    const std::scoped_lock lock(mutex_);
    parts_ = std::move(parts);
    try {
      give_back();
    } catch (const Error&) {
      failure = std::current_exception();
    }
  };
  group_.set_up(kSuspend, options, prepare, commit, {.text = "idle memory"});

  // A GPU's memory is free only when the peers have unmapped it too.
  const auto report = [&](Step&) {
    if (failure) std::rethrow_exception(failure);
  };
  group_.set_up(kSuspend, options, report, [] {}, {.text = "no memory", .allows_suspension = true});
}

void Suspension::resume(const Options& options) {
  const std::unique_lock one_call = take_turn("resume");
  if (!group_.supervisor->is_suspended()) return;
  const auto obtain = [&](Step& step) {
    step.gather({});  // A rank that comes early leaves the memory to others until all are there.
    group_.space->sweep();
    std::unique_lock lock(mutex_);
    for (const Part& part : parts_) {
      part.visit([&](Residence& residence, std::size_t) { residence.resume(*part.claim); });
    }
    lock.unlock();
    if (Suspender* suspender = group_.mapper->suspender()) suspender->remap(step);
  };
  const auto commit = [&] {
    const std::scoped_lock lock(mutex_);
    parts_.clear();
    group_.supervisor->set_suspended(false);
  };
  try {
    group_.set_up("resume", options, obtain, commit, {.allows_suspension = true});
  } catch (const Error&) {
    // A rank that has failed cannot know that the step failed on its peers, which may be at work.
    const std::scoped_lock lock(mutex_);
    if (!group_.team->is_gone(group_.rank)) give_back();
    throw;
  }
}

void Suspension::abandon() {
  const std::scoped_lock lock(mutex_);
  despite_errors(parts_, [](const Part& part) {
    part.visit([&](Residence& residence, std::size_t used_bytes) {
      residence.withdraw(*part.claim, used_bytes != 0);
    });
  });
  parts_.clear();
}

void Suspension::try_to_abandon() noexcept {
  try {
    abandon();
  } catch (const std::exception& error) {
    group_.log.info("a buffer outlives its suspended group without memory: ", error.what());
  }
}

std::unique_lock<std::mutex> Suspension::take_turn(std::string_view action) {
  group_.supervisor->check(action);
  if (is_inside_wait())
    reject(action, ": this thread is waiting in another call; finish that first");
  return std::unique_lock(call_mutex_);
}

void Suspension::check_is_possible(Contents contents) const {
  if (contents != Contents::discard && contents != Contents::keep) {
    reject(static_cast<int>(contents), " is not a Contents");
  }
  if (!obstacle_.empty()) {
    fail(ErrorCode::unavailable, "the ", to_string(group_.options.backend),
         " backend cannot give its memory back: ", obstacle_, "; use the cuda backend");
  }
  const StreamEngine* engine = group_.hosts ? group_.hosts->stream_engine : nullptr;
  if (engine != nullptr && engine->is_in_graph() && environment("NCCL_GRAPH_REGISTER") != "0") {
    fail(ErrorCode::unavailable, "NCCL may have registered the memory of a captured call across ",
         "hosts, and would go on using it; start every rank with NCCL_GRAPH_REGISTER=0");
  }
}

std::optional<int> Suspension::come_to_rest(Step& step) const {
  const std::shared_ptr<QueuedWork>& queued = group_.executor->queued();
  const auto is_idle = [&] {
    group_.supervisor->check("");
    return !group_.progress->is_busy() && group_.lanes->are_idle() &&
           (!queued || queued->is_idle());
  };
  // Before the device is waited for, since that of a rank that is a thread has its peers' kernels.
  const std::vector<int> idle = gather_values(step, int{poll_until(kTimeForRequests, is_idle)});
  if (const auto busy = std::ranges::find(idle, 0); busy != idle.end()) {
    return static_cast<int>(busy - idle.begin());
  }
  if (!queued) return std::nullopt;
  // For what the group does not see: replays of graphs, and the caller's kernels.
  group_.runtime().synchronize_device();
  group_.supervisor->check("");
  group_.supervisor->check_expiry("");
  return std::nullopt;
}

Ranges Suspension::preserved_ranges(Step& step) {
  const bool has_half_calls = std::ranges::max(gather_values(step, int{has_half_calls_})) != 0;
  Lanes& lanes = *group_.lanes;
  Ranges ranges = {{reinterpret_cast<std::byte*>(lanes.fault_flags()), lanes[0].own}};
  // The rest of a lane's scratch holds nothing between calls.
  for (int lane = 0; lane < lanes.count(); ++lane) {
    ranges.emplace_back(lanes[lane].own, group_.executor->geometry().layout.copy_engine_area);
    if (!group_.hosts) continue;
    ranges.emplace_back(group_.hosts->area(group_.rank, lane, Area::letters, 0),
                        group_.hosts->area(group_.rank, lane, Area::staged, 0));
  }
  const std::scoped_lock lock(mutex_);
  for (const std::weak_ptr<const Preserver>& weak : preservers_) {
    if (const auto preserver = weak.lock())
      std::ranges::copy((*preserver)(has_half_calls), std::back_inserter(ranges));
  }
  std::ranges::sort(ranges, {}, start_of);
  return ranges;
}

std::vector<Suspension::Part> Suspension::list_parts(Step& step, Contents contents) {
  const Ranges preserved = preserved_ranges(step);
  std::vector<Part> parts;
  for (const std::shared_ptr<Segment>& segment : group_.allocator->segments()) {
    const auto residence = std::make_shared<Residence>(segment, group_.options.device);
    // One of which nothing is known, such as the signal pads', keeps all.
    const Ranges kept = within(*segment, preserved);
    parts.push_back(
        {{}, residence, residence->claim(), {.kept = kept.empty() ? all_of(*segment) : kept}});
  }

  const auto add = [&](const std::shared_ptr<PoolSegment>& segment,
                       std::shared_ptr<Residence::Claim> claim, bool knows_all) {
    const Segment& memory = *segment->memory;
    const auto known = [windows = std::weak_ptr(group_.windows), &memory, knows_all] {
      const std::shared_ptr<WindowCache> cache = windows.lock();
      return knows_all ? all_of(memory) : cache ? cache->extents_in(memory) : Ranges();
    };
    const bool keeps_all = contents == Contents::keep && segment->used_bytes() != 0;
    parts.push_back({segment,
                     nullptr,
                     std::move(claim),
                     {known, keeps_all ? all_of(memory) : within(memory, preserved)}});
  };
  SymmetricSpace::Claims mapped = group_.space->claims();
  for (const std::shared_ptr<PoolSegment>& segment : group_.pool->segments()) {
    auto entry = mapped.extract(segment);
    add(segment, entry ? std::move(entry.mapped()) : segment->residence.claim(), true);
  }
  for (const auto& [segment, claim] : mapped) {
    const auto registration = group_.registered_pools->registration_of(segment->memory->data());
    add(segment, claim, registration.has_value());
  }
  return parts;
}

/// With the lock held.
void Suspension::give_back() {
  if (Suspender* suspender = group_.mapper->suspender()) suspender->unmap();
  despite_errors(parts_, [](const Part& part) {
    part.visit([&](Residence& residence, std::size_t used_bytes) {
      residence.suspend(*part.claim, part.terms, used_bytes);
    });
  });
}

}  // namespace symmem::detail
