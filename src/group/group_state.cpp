#include "group/group_state.hpp"

#include <chrono>
#include <thread>
#include <utility>

#include "bootstrap/interruption.hpp"
#include "group/failure/diagnosis.hpp"
#include "group/failure/fault_text.hpp"
#include "group/operand.hpp"
#include "group/requests/started_calls.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"

namespace symmem::detail {

GroupState::GroupState(std::unique_ptr<Team> members, GroupOptions chosen,
                       std::optional<Topology> layout)
    : team(std::move(members)),
      rank(team->rank()),
      size(team->size()),
      topology(layout ? std::move(*layout) : Topology::one_host(rank, size)),
      options(std::move(chosen)),
      timeout_(resolve_timeout(options)) {
  options.timeout = timeout_;
}

int GroupState::look_up_place(std::string_view action, int peer) const {
  naming_errors(action, [&] { check_rank(peer, static_cast<std::size_t>(world_size), "rank"); });
  if (topology.is_near(peer)) return topology.place_of(peer);
  reject(action, ": rank ", peer, " is on ", topology.describe(topology.hosts()[peer]),
         ", whose memory rank ", world_rank,
         " cannot reach; ask can_reach() first, and use collectives or send() between hosts");
}

Error GroupState::why_gone(int place) const {
  if (topology.host_count() == 1 || team->failure_of(place)) return team->why_gone(place);
  const int peer = topology.ranks_of(topology.host())[place];
  return {ErrorCode::peer_lost,
          concat("rank ", peer, " on ", topology.describe(topology.host()),
                 team->has_died(place) ? " has died" : " has left the group"),
          peer};
}

bool GroupState::acknowledge_expiry() {
  if (!executor->queued()) return true;
  if (!executor->queued()->is_idle()) return false;
  std::uint32_t* word = &lanes->fault_flags()->has_unseen_expiry;
  runtime().zero_now(word, sizeof(*word));
  return true;
}

/// A destructor must not wait for a peer, yet queued kernels need the lanes, and their peers must
/// not see this rank leave before they have run.
void GroupState::destroy(GroupState* state) noexcept {
  // A fork copies no threads, and may have caught any lock held.
  if (state->supervisor->is_forked_copy()) return;
  state->supervisor->silence();
  state->suspension->try_to_abandon();
  const std::shared_ptr<QueuedWork> queued = state->executor->queued();
  if (!queued) state->supervisor->close();
  // It leaks if the body of one of its own requests has dropped it.
  if (!state->progress->stop()) return state->team->leave();
  std::unique_ptr<GroupState> owner(state);
  if (!queued) return;
  // As in close(): the kernels of requests that nothing waits for give up after all others.
  const auto stop_the_rest = [queued](GroupState* last) {
    last->supervisor->close();
    if (last->hosts) last->hosts->close(kFlushTime);
    queued->release_after(std::unique_ptr<GroupState>(last));
  };
  queued->foreground()->release_after(std::shared_ptr<GroupState>(owner.release(), stop_the_rest));
}

GroupState::~GroupState() {
  team->leave();  // First: it stops the monitor thread, which uses the rest.
  if (space) space->close();
}

void GroupState::reject_timeout() {
  reject("the timeout must be positive; leave it unset to use the group's");
}

SymmetricSpace::Guards GroupState::space_guards() const {
  // Relaxed: whatever failed a call of this rank came before the release of its buffers.
  const auto has_failed = [&health = executor->health()] {
    using device::detail::load_relaxed;
    return (load_relaxed(&health.stopped) | load_relaxed(&health.fatal.written)) != 0;
  };
  const auto has_ended = [this, has_failed] {
    bool refuses_calls = has_failed();
    for (int peer = 0; peer < size; ++peer) refuses_calls = refuses_calls || team->is_gone(peer);
    return refuses_calls && lanes->are_idle();
  };
  return {has_failed, has_ended};
}

void GroupState::set_up(std::string_view action, const Options& call,
                        const std::function<void(Step&)>& body, const std::function<void()>& commit,
                        const SetUpTerms& terms) {
  const nvtx::Range range(profiler, action);
  supervisor->check(action);
  if (is_inside_wait())
    reject(action, ": this thread is waiting in another call; finish that first");
  const std::scoped_lock lock(set_up_mutex_);
  if (supervisor->is_suspended() && !terms.allows_suspension) supervisor->admit(action);
  (*lanes)[0].record->note_step(action);
  // What a step has mapped stays only if the step succeeds.
  const std::unique_ptr<SymmetricSpace, decltype([](auto* drafts) { drafts->roll_back(); })> undo(
      space.get());
  const bool has_bad_timeout = call.timeout && call.timeout->count() <= 0;
  const StepOptions step_options{
      .timeout = has_bad_timeout ? timeout_ : timeout(call),
      .position = lanes->calls(),
      .terms = terms.bytes.value_or(0),
      .spins = executor->spins(),
      .while_waiting = [this, &action, &call, watch = CrossedCalls()]() mutable {
        if (const std::optional<Error> crossed = watch.find(*this, action)) {
          // A caller who set a timeout expects to go on, and may yet join the peers' collective.
          if (!call.timeout) supervisor->fail(*crossed);
          throw Error(*crossed);
        }
      }};
  // Arguments are judged inside the step, so that the peers hear of a bad one.
  const auto checked_body = [&](Step& step) {
    if (has_bad_timeout) reject_timeout();
    const std::uint64_t capture = runtime().capture_of(call.stream);
    if (capture != 0 && capture != Runtime::kForeignCapture && !terms.allows_capture) {
      reject(
          "it must meet the peers, which cannot be captured in a graph; do it once before "
          "the capture begins");
    }
    body(step);
  };
  const bool logs = log.wants(LogLevel::info);
  const auto start =
      logs ? std::chrono::steady_clock::now() : std::chrono::steady_clock::time_point();
  std::optional<Error> failure;
  try {
    team->run_step(action, step_options, checked_body);
  } catch (const Error& error) {
    log.info(error.what());
    failure = topology.restate(with_last_calls(*this, error));
  }
  if (hosts) {
    naming_errors(action, [&] {
      hosts->conclude(step_options,
                      terms.bytes ? concat(action, " of ", *terms.bytes, " bytes")
                                  : concat(action, terms.text.empty() ? "" : " of ", terms.text),
                      failure);
    });
  }
  if (failure) throw Error(*failure);
  space->commit();
  commit();
  if (logs) {
    log.info(action, " took ", format_duration(std::chrono::steady_clock::now() - start));
  }
}

void GroupState::sync_local_pool(const PoolState& grown) {
  if (is_inside_wait()) return;  // This thread may hold the lock. The next sync will do it.
  const std::scoped_lock lock(set_up_mutex_);
  registered_pools->sync_locally(grown);
}

void GroupState::count_rejection(Scope scope, const Options& call) {
  if (supervisor->is_suspended()) return;  // The peers refuse theirs too.
  const bool is_message = scope == Scope::pair;
  const bool has_lane = call.lane >= 0 && call.lane < lanes->count();
  try {
    // Without a valid lane, the peers may be making this call on any.
    for (int index = 0; index < lanes->count(); ++index) {
      if (has_lane && index != call.lane) continue;
      Lane& lane = (*lanes)[index];
      if (!is_message && lane.unfinished != 0 && !lane.started->has_called()) {
        lane.started->start(
            [this](const Options& later) { count_rejection(Scope::collective, later); },
            {.lane = index});
        continue;
      }
      if (hosts && is_message) ++hosts->lanes[index].messages_rejected;
      LaneHeader* header = lane.header();
      executor->count_rejection(header, is_message ? &header->messages_rejected : &header->rejected,
                                call.stream);
    }
  } catch (const Error& error) {
    progress->give_up({error.code(),
                       concat("rank ", world_rank, " could not enqueue a call: ", error.what()),
                       world_rank});
  }
}

void GroupState::check_belongs(const PoolState& candidate) const {
  const auto describe = [](Backend backend, Device device) {
    return concat("the ", to_string(backend), " backend",
                  device.is_cuda() ? concat(" on device ", device.index()) : "");
  };
  if (candidate.device() == options.device && candidate.backend() == options.backend) return;
  reject("the memory is from ", describe(candidate.backend(), candidate.device()),
         ", but the group uses ", describe(options.backend, options.device),
         "; allocate it from the group, or from a pool with the group's device and backend");
}

void GroupState::wait_for_queued_calls() const {
  if (executor->queued()) return wait_for(*executor->queued());
  for (int lane = 0; lane < lanes->count(); ++lane) (*lanes)[lane].started->drain();
}

void GroupState::wait_for(QueuedWork& work) const {
  const device::ThisBlock thread;
  const std::uint64_t start = thread.now_ns();
  // The driver's own waits cannot be interrupted.
  while (can_be_interrupted() && !work.is_idle()) {
    const std::uint64_t waited = thread.now_ns() - start;
    if (waited > kLongWaitNs && is_interrupted()) {
      supervisor->fail(
          {ErrorCode::aborted, concat("rank ", world_rank, " was interrupted"), world_rank});
      break;
    }
    thread.rest(waited);
  }
  work.wait();
}

void GroupState::close() {
  if (supervisor->is_forked_copy() || supervisor->is_closed()) return;
  const std::shared_ptr<QueuedWork>& queued = executor->queued();
  const auto finish = [&](QueuedWork& work) {
    try {
      wait_for(work);
    } catch (const Error& error) {
      supervisor->fail(error);  // The context is broken, so nothing is running any more.
    }
  };
  if (queued) finish(*queued->foreground());
  log.info("closing");
  supervisor->close();
  team->leave();
  // The kernels of requests that nothing waits for give up now.
  if (hosts) hosts->close(timeout_);
  if (queued) finish(*queued);
  // A signal handler or a request has called: what runs below it holds a lane or the lock, and ends
  // now.
  if (!progress->stop() || is_inside_wait()) return;
  // Another thread's call ends soon now, and until then reads the mappings. Acquire: pairs with its
  // end.
  for (int index = 0; index < lanes->count(); ++index) {
    for (Lane* lane : {&(*lanes)[index], &lanes->for_messages(index)}) {
      while (lane->is_busy.exchange(true, std::memory_order_acquire)) std::this_thread::yield();
      lane->is_busy.store(false, std::memory_order_release);
    }
  }
  const std::scoped_lock lock(set_up_mutex_);
  if (hosts && !queued) {
    const std::scoped_lock no_subgroup_forms(hosts->lanes.front().mutex);
    hosts->engine.reset();
  }
  suspension->try_to_abandon();
  registered_pools->clear();
  windows->clear();
  space->close();
  if (Registry* registry = mapper->registry()) registry->give_back();
}

}  // namespace symmem::detail
