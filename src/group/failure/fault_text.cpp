#include "group/failure/fault_text.hpp"

#include <algorithm>
#include <string>

#include "protocol/count_error.hpp"
#include "protocol/signature.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"

namespace symmem::detail {
namespace {

using device::detail::Fault;

const char* what_peer_did_not_do(Operation operation) {
  switch (operation) {
    case Operation::signal: return "take the previous signal";
    case Operation::wait: return "signal";
    case Operation::wait_until: return "write the awaited value";
    case Operation::send: return "receive";
    case Operation::receive: return "send";
    default: return "arrive";
  }
}

Error describe_count_error(const Fault& fault) {
  const auto word = [&](int index) { return static_cast<std::int64_t>(fault.mine.words[index]); };
  const std::int64_t index = word(1);
  const std::int64_t value = word(2);
  const std::int64_t limit = word(3);
  const auto error = [&](const auto&... parts) {
    return Error(ErrorCode::invalid_argument, concat("on rank ", fault.peer, ", ", parts...),
                 fault.peer);
  };
  switch (static_cast<CountError::Kind>(word(0))) {
    case CountError::Kind::bad_split:
      return error("split ", index, " is ", value, "; use 0 to the input's ", limit, " rows");
    case CountError::Kind::input_overrun:
      return error("split ", index, " starts at row ", value, " and does not fit the input's ",
                   limit, " rows; check the splits");
    case CountError::Kind::output_overrun:
      return error("the output needs ", value, " rows, but has ", limit, "; give it more");
    case CountError::Kind::wrong_total:
      return error(value, " rows come back, but the output's tokens have ", limit,
                   " entries; combine as many tokens as were last dispatched");
    case CountError::Kind::bad_position:
      return error("position ", index, " is ", value, ", of ", limit,
                   " rows; pass the routing as dispatch gave it");
    case CountError::Kind::bad_expert:
      return error("entry ", index, " names expert ", value, "; use 0 to ", limit - 1,
                   ", or -1 for none");
    case CountError::Kind::full_expert:
      return error("expert ", index, " gets ", value, " rows, but has room for ", limit,
                   "; give the outputs more");
    case CountError::Kind::not_sent:
      return error("there is no such call to receive; send first, with the same arguments");
    case CountError::Kind::not_received:
      return error("the exchange's last call was only sent; receive it first");
    default:
      return {ErrorCode::mismatch,
              concat("rank ", index, " sends ", value, " elements to rank ", fault.peer,
                     ", which expects ", limit, "; make the counts agree"),
              fault.peer};
  }
}

/// A kernel's access to a window. The words are the element and the window's size, or zeros.
Error describe_stray_access(const Fault& fault, const Team& team) {
  const auto named = [&](const auto&... parts) {
    return Error(ErrorCode::invalid_argument,
                 concat("a kernel of rank ", team.rank(), " named ", parts...), team.rank());
  };
  if (fault.peer < 0 || fault.peer >= team.size()) {
    return named("peer ", fault.peer, "; use 0 to ", team.size() - 1);
  }
  if (fault.mine.words[1] == 0) return named("an element beyond its window; check the index");
  return named("element ", static_cast<std::int64_t>(fault.mine.words[0]), " of a window of ",
               fault.mine.words[1], "; mask the offsets that lie outside");
}

Error describe_cause(const Fault& fault, const Team& team) {
  switch (fault.status) {
    case Status::mismatch:
      if (scope_of(fault.operation) == Scope::pair) {
        return describe_mismatch(Envelope::in(fault.mine), team.rank(), Envelope::in(fault.theirs),
                                 fault.peer);
      }
      return {ErrorCode::mismatch,
              describe_mismatch(unpack(fault.mine), team.rank(), unpack(fault.theirs), fault.peer),
              fault.peer};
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
    case Status::bad_counts: return describe_count_error(fault);
    case Status::not_atomic:
      return {ErrorCode::unavailable, describe_refused_add(team.rank(), fault.peer), team.rank()};
    default:
      return {
          ErrorCode::aborted,
          concat("rank ", team.rank(), " was interrupted, or closed the group, while it waited"),
          team.rank()};
  }
}

}  // namespace

std::string describe_mismatch(const SignatureFields& mine, int rank, const SignatureFields& theirs,
                              int peer) {
  const auto differ = [&](const char* subject, const auto& own, const auto& other,
                          const char* remedy = "make the same call on every rank") {
    return concat("ranks differ in ", subject, ": rank ", rank, " has ", own, ", but rank ", peer,
                  " has ", other, "; ", remedy);
  };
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
  if (mine.root != theirs.root) return differ("the root", mine.root, theirs.root);
  if (mine.algorithm != theirs.algorithm) {
    return differ("the algorithm", to_string(mine.own_algorithm), to_string(theirs.own_algorithm));
  }
  if (mine.shape != theirs.shape && mine.algorithm == Algorithm::copy_engine) {
    return concat("ranks ", rank, " and ", peer, " differ in the input's buffer or offset; copy ",
                  "engines need the same on every rank, so pass that, or use another algorithm");
  }
  if (mine.shape != theirs.shape) {
    return differ("the shape", concat("digest ", mine.shape), concat("digest ", theirs.shape),
                  "pass the same rows, strides, axes, tiles and alignment on every rank");
  }
  return differ("the number of blocks", mine.own_blocks, theirs.own_blocks,
                "pass the same max_blocks on every rank");
}

Error describe_mismatch(const Envelope& expected, int rank, const Envelope& sent, int peer) {
  const auto fields = [](const Envelope& of) {
    return SignatureFields{
        .type = of.type, .rejected = of.rejected, .count = of.bytes / size_of(of.type)};
  };
  return {ErrorCode::mismatch,
          concat(sent.tag == 0 ? "" : concat("for tag ", sent.tag, ", "),
                 describe_mismatch(fields(expected), rank, fields(sent), peer)),
          peer};
}

std::string describe_refused_add(int rank, int peer) {
  return concat("rank ", rank, " cannot add to a word of rank ", peer, ", since the link between ",
                "their GPUs has no atomics; ask has_native_atomics() first, or give each sender a ",
                "word of its own to set");
}

Error describe(const Fault& fault, const Team& team) {
  if (fault.status == Status::out_of_range && fault.operation == Operation::update) {
    return describe_stray_access(fault, team);
  }
  return prefixed(name_of(fault.operation), describe_cause(fault, team));
}

Error describe_timeout(const Fault& fault, std::span<const int> absent) {
  const auto waited = std::min<std::uint64_t>(fault.timeout_ns, Duration::max().count());
  return {ErrorCode::timeout,
          concat(name_of(fault.operation), ": ", format_ranks(absent), " did not ",
                 what_peer_did_not_do(fault.operation),
                 has_channel(fault.operation) ? concat(" on channel ", fault.channel) : "",
                 " within ", format_duration(Duration(waited)), "; check that ",
                 absent.size() == 1 ? "it makes" : "they make",
                 " the matching call, or raise the timeout if that is slow"),
          fault.peer};
}

Error prefixed(std::string_view action, const Error& error) {
  const std::string prefix = concat(action, ": ");
  if (action.empty() || std::string_view(error.what()).starts_with(prefix)) return error;
  return {error.code(), prefix + error.what(), error.rank()};
}

}  // namespace symmem::detail
