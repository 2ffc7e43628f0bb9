#include "group/failure/diagnosis.hpp"

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "bootstrap/meeting.hpp"
#include "exec/cpu/simd/kernels.hpp"
#include "group/failure/fault_text.hpp"
#include "group/failure/flight_record.hpp"
#include "group/group_state.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"

namespace symmem::detail {
namespace {

constexpr std::string_view kLastCalls = "Last calls";

/// How many of these calls a rank has begun on a lane.
std::uint64_t count_begun(const GroupState& group, Operation operation, int rank, int lane) {
  const FlightRecord& record = FlightRecord::of(*group.team, rank, lane);
  if (operation == Operation::window_barrier) return record.window_barriers();
  if (!group.options.device.is_cuda() || group.supervisor->is_suspended())
    return record.collectives();
  // The host knows neither how far a stream has come, nor what graphs have replayed. This rank's
  // own later kernels still start, so its count is taken from those that have finished.
  LaneHeader header{};
  group.runtime().copy_now((*group.lanes)[lane].peers[rank], &header, sizeof(header));
  // Rounded up: a call has begun once any of its blocks has.
  const std::uint64_t started = (header.started + (1 << kCallShift) - 1) >> kCallShift;
  return rank == group.rank ? std::min(started, (header.finished >> kCallShift) + 1) : started;
}

/// A wait gives up on one peer. This finds the others that have not begun the call either.
std::vector<int> find_absent(const GroupState& group, const device::detail::Fault& fault) {
  const bool is_collective = scope_of(fault.operation) == Scope::collective;
  const bool is_counted = is_collective || (fault.operation == Operation::window_barrier &&
                                            !group.options.device.is_cuda());
  try {
    for (int lane = 0; is_counted && lane < group.lanes->count(); ++lane) {
      const std::uint64_t own = count_begun(group, fault.operation, group.rank, lane);
      const std::vector<int> absent = ranks_where(group.size, [&](int rank) {
        return rank != group.rank && count_begun(group, fault.operation, rank, lane) < own;
      });
      if (std::ranges::count(absent, fault.peer) != 0) return absent;
    }
  } catch (const Error&) {
    return {fault.peer};  // The GPU has failed too.
  }
  return {fault.peer};
}

}  // namespace

Error explain(const GroupState& group, const device::detail::Fault& fault) {
  if (const auto error = group.lookout ? group.hosts->explain(fault) : std::nullopt) {
    return prefixed(name_of(fault.operation), *error);
  }
  if (fault.status == Status::peer_gone) {
    return prefixed(name_of(fault.operation), group.why_gone(fault.peer));
  }
  // These name a rank of the whole group.
  if (fault.status == Status::bad_counts) return describe(fault, *group.team);
  return group.topology.restate(
      fault.status == Status::timeout
          ? with_last_calls(group, describe_timeout(fault, find_absent(group, fault)))
          : describe(fault, *group.team));
}

Error with_last_calls(const GroupState& group, const Error& error) {
  // A failure that a peer announced has them already.
  const bool has_them = std::string_view(error.what()).find(kLastCalls) != std::string_view::npos;
  // Those of other machines would be out of date.
  if (error.code() != ErrorCode::timeout || has_them || group.team->spans_machines()) return error;
  return {error.code(),
          concat(error.what(), ". ", kLastCalls, group.options.device.is_cuda() ? " enqueued" : "",
                 ": ", describe_last_calls(*group.team, group.options.lanes)),
          error.rank()};
}

std::optional<Error> CrossedCalls::find(const GroupState& group, std::string_view step) {
  const auto record = [&](int rank, int lane) -> const FlightRecord& {
    return FlightRecord::of(*group.team, rank, lane);
  };
  const auto is_set_up_threads = [&](int rank, int lane) {
    const std::uint64_t thread = record(rank, lane).thread();
    // A lane's first call is most likely to come from the thread that formed the group.
    return (thread != 0 ? thread : group.forming_thread) == record(rank, 0).set_up_thread();
  };
  for (int lane = 0; lane < group.lanes->count(); ++lane) {
    // The progress thread is going to make those.
    if ((*group.lanes)[lane].unfinished != 0) continue;
    for (int peer = 0; peer < group.size && is_set_up_threads(group.rank, lane); ++peer) {
      if (record(peer, lane).collectives() <= record(group.rank, lane).collectives() ||
          !is_set_up_threads(peer, lane)) {
        continue;
      }
      if (!patience_) patience_.emplace(kPatience);
      if (!patience_->has_passed()) return std::nullopt;
      patience_.reset();
      // On a GPU the call may not be running yet, or may only have been captured.
      const auto begun = [&](int rank) {
        return count_begun(group, Operation::barrier, rank, lane);
      };
      if (begun(peer) <= begun(group.rank)) return std::nullopt;
      return group.topology.restate({ErrorCode::mismatch,
                                     concat("rank ", group.rank, " is in ", step, ", but rank ",
                                            peer, " is in ", record(peer, lane).describe(),
                                            "; all ranks must make the same calls in one order"),
                                     peer});
    }
  }
  patience_.reset();
  return std::nullopt;
}

Error still_pending(const GroupState& group, Duration timeout) {
  return group.topology.restate(with_last_calls(
      group, {ErrorCode::timeout, concat("wait: the request did not end within ",
                                         format_duration(timeout), ", and is still pending")}));
}

void log_choices(const GroupState& group) {
  if (!group.log.wants(LogLevel::info)) return;
  const GroupOptions& options = group.options;
  const Geometry& geometry = group.executor->geometry();
  group.log.info("backend ", to_string(options.backend), ": ", group.backend_reason);
  group.log.info("ranks are ", group.team->is_threads() ? "threads" : "processes", "; timeout ",
                 format_duration(*options.timeout), "; lanes ", options.lanes, ", each with ",
                 format_size(geometry.layout.staging_bytes), " of staging; signal pads of ",
                 options.signal_pad_bytes, " bytes");
  const bool is_tuned = group.tuning.table.find(group.site, group.size) != nullptr;
  const std::string& path = group.tuning.path;
  group.log.info("thresholds for ", name_of(group.site), " with ", group.size, " ranks, ",
                 is_tuned       ? "from " + path
                 : path.empty() ? "built in"
                                : concat("built in, as ", path, " has no such row"),
                 ": ", describe(geometry.thresholds));
  if (options.device.is_cuda()) {
    const std::string& reason = group.space->no_multicast_reason;
    group.log.info("CUDA device ", options.device.index(), "; at most ", geometry.most_blocks,
                   " blocks a call; ", reason.empty() ? "multicast" : "no multicast: ", reason);
  } else {
    group.log.info("SIMD ", simd::select_level().name, "; ", geometry.cpu_threads, " of at most ",
                   geometry.most_blocks, " threads a call; waits ",
                   group.executor->spins() == 0 ? "yield at once, as ranks outnumber cores"
                                                : "spin before they yield");
  }
}

void log_call(const GroupState& group, int lane, const Call& call, const Plan& plan,
              const SignatureFields& fields) {
  const auto kind = [](Location location) {
    return location == kOrdinaryMemory ? "ordinary" : "symmetric";
  };
  const bool has_operands =
      scope_of(call.operation) == Scope::collective && call.operation != Operation::barrier;
  group.log.write(concat(
      "lane ", lane, ": ", FlightRecord::of(*group.team, group.rank, lane).describe(), ": ",
      to_string(plan.algorithm),
      group.options.device.is_cuda() ? concat(", blocks ", plan.blocks)
      : plan.blocks > 1              ? concat(", threads ", plan.blocks)
                                     : "",
      has_operands ? concat(", ", kind(fields.input), " input, ", kind(fields.output), " output")
                   : ""));
}

}  // namespace symmem::detail
