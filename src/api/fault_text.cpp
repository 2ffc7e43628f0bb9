#include "api/fault_text.hpp"

#include <algorithm>
#include <string>

#include "protocol/signature.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"

namespace symmem::detail {
namespace {

using device::Status;
using device::detail::Fault;

std::string describe_location(Location location) {
  return location == kOrdinaryMemory ? "ordinary memory" : concat("symmetric address ", location);
}

/// The most basic difference, since the later fields follow from the earlier ones.
std::string describe_mismatch(const Fault& fault, int rank) {
  const SignatureFields mine = unpack(fault.mine);
  const SignatureFields theirs = unpack(fault.theirs);
  const auto differ = [&](const char* subject, const auto& own, const auto& other,
                          const char* remedy = "make the same call on every rank") {
    return concat("ranks differ in ", subject, ": rank ", rank, " has ", own, ", but rank ",
                  fault.peer, " has ", other, "; ", remedy);
  };
  constexpr const char* kSameBuffer = "pass the same buffer, at the same offset, on every rank";
  if (mine.rejected != theirs.rejected) {
    return differ("the number of calls rejected for bad arguments", mine.rejected, theirs.rejected,
                  "a call that only some ranks reject ends the group");
  }
  if (mine.operation != theirs.operation) {
    return differ("the operation", name_of(mine.operation), name_of(theirs.operation));
  }
  if (mine.type != theirs.type) {
    return differ("the type", to_string(mine.type), to_string(theirs.type));
  }
  if (mine.count != theirs.count) return differ("the count", mine.count, theirs.count);
  if (mine.op != theirs.op) return differ("the operator", to_string(mine.op), to_string(theirs.op));
  if (mine.input != theirs.input) {
    return differ("the input buffer", describe_location(mine.input),
                  describe_location(theirs.input), kSameBuffer);
  }
  if (mine.output != theirs.output) {
    return differ("the output buffer", describe_location(mine.output),
                  describe_location(theirs.output), kSameBuffer);
  }
  if (mine.algorithm != theirs.algorithm) {
    return differ("the algorithm", to_string(mine.algorithm), to_string(theirs.algorithm));
  }
  return differ("the number of blocks", mine.blocks, theirs.blocks,
                "pass the same max_blocks on every rank");
}

std::string describe_timeout(const Fault& fault) {
  const bool has_channel = fault.operation <= Operation::window_barrier && fault.channel >= 0;
  const auto waited = std::min<std::uint64_t>(fault.timeout_ns, Duration::max().count());
  return concat("rank ", fault.peer,
                fault.operation == Operation::signal ? " did not take the previous signal"
                : fault.operation == Operation::wait ? " did not signal"
                                                     : " did not arrive",
                has_channel ? concat(" on channel ", fault.channel) : "", " within ",
                format_duration(Duration(waited)),
                "; check that it makes the matching call, or raise the timeout");
}

Error describe_cause(const Fault& fault, const Team& team) {
  switch (fault.status) {
    case Status::timeout: return {ErrorCode::timeout, describe_timeout(fault), fault.peer};
    case Status::peer_gone: return team.why_gone(fault.peer);
    case Status::mismatch:
      return {ErrorCode::mismatch, describe_mismatch(fault, team.rank()), fault.peer};
    case Status::lane_busy:
      return {
          ErrorCode::invalid_argument,
          concat("two calls of rank ", team.rank(), " ran on one lane at once; order the graphs ",
                 "that hold them, or give each a lane of its own"),
          team.rank()};
    case Status::out_of_range:
      return {ErrorCode::invalid_argument,
              concat("a kernel of rank ", team.rank(), " named peer ", fault.peer, " and channel ",
                     fault.channel, ", one of which does not exist"),
              team.rank()};
    default: return {ErrorCode::aborted, "the group was stopped"};
  }
}

}  // namespace

std::string_view name_of(device::Operation operation) noexcept {
  switch (operation) {
    case Operation::wait: return "wait";
    case Operation::signal: return "signal";
    case Operation::window_barrier: return "window barrier";
    case Operation::barrier: return "barrier";
    case Operation::all_reduce: return "all_reduce";
  }
  return "an unknown operation";
}

Error describe(const Fault& fault, const Team& team) {
  return prefixed(name_of(fault.operation), describe_cause(fault, team));
}

Error prefixed(std::string_view action, const Error& error) {
  const std::string prefix = concat(action, ": ");
  if (action.empty() || std::string_view(error.what()).starts_with(prefix)) return error;
  return {error.code(), prefix + error.what(), error.rank()};
}

}  // namespace symmem::detail
