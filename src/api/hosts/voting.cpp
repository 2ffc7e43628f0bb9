// How the ranks of all hosts compare their calls before any writes to the caller's memory.

#include <algorithm>
#include <string>
#include <tuple>

#include "api/failure/fault_text.hpp"
#include "api/hosts/hosts_call.hpp"
#include "support/errors.hpp"

namespace symmem::detail {
namespace {

template <std::size_t kSize>
void set_text(std::array<char, kSize>& room, std::string_view text) {
  text.copy(room.data(), kSize - 1);
}

/// Buffers and algorithms are each host's own affair.
bool are_alike(const Statement& first, const Statement& second) {
  const auto compared = [](const Statement& statement) {
    const SignatureFields& fields = statement.fields;
    return std::tie(fields.rejected, fields.operation, fields.type, fields.count, fields.op,
                    fields.root, fields.shape, statement.step);
  };
  return compared(first) == compared(second);
}

void merge(Ballot& into, const Ballot& next) {
  if (into.dissent.rank < 0) {
    into.dissent = are_alike(into.first, next.first) ? next.dissent : next.first;
  }
  into.most = std::max(into.most, next.most);
  if (next.objector >= 0 && (into.objector < 0 || next.objector < into.objector)) {
    into.objector = next.objector;
    into.blamed = next.blamed;
    into.code = next.code;
    into.objection = next.objection;
  }
}

}  // namespace

std::optional<Error> compare_statements(const Topology& topology, const Statement& first,
                                        const Statement& second) {
  if (are_alike(first, second)) return std::nullopt;
  const auto activity = [](const Statement& statement) {
    return statement.step[0] != 0 ? statement.step.data() : name_of(statement.fields.operation);
  };
  const std::string difference =
      first.step == second.step
          ? describe_mismatch(first.fields, first.rank, second.fields, second.rank)
          : concat("ranks differ in the call: rank ", first.rank, " has ", activity(first),
                   ", but rank ", second.rank, " has ", activity(second),
                   "; make the same call on every rank");
  return Error(ErrorCode::mismatch,
               concat(difference, ". Rank ", second.rank, " is on ",
                      topology.describe(topology.hosts()[second.rank])),
               second.rank);
}

Statement HostsCall::state(SignatureFields fields, std::string_view step) const {
  fields.input = fields.output = kOrdinaryMemory;
  fields.rejected = hosts_.lanes[options_.lane].rejected[static_cast<std::size_t>(traffic_)];
  Statement statement{topology().rank(), fields};
  set_text(statement.step, step);
  return statement;
}

std::optional<Error> HostsCall::vote(const Statement& statement,
                                     const std::optional<Error>& objection, std::uint64_t& most) {
  const int rank = topology().rank();
  const std::vector<int>& team = topology().ranks_of(topology().host());
  Ballot& own = seat(rank).ballot = {.first = statement, .most = most};
  if (objection) {
    own.objector = rank;
    own.blamed = objection->rank();
    own.code = objection->code();
    set_text(own.objection, objection->what());
  }
  meet();
  if (rank == team.front()) {
    Ballot teams = own;
    for (const int other : std::span(team).subspan(1)) merge(teams, seat(other).ballot);
    seat(rank).outcome = poll_hosts(teams);
  }
  meet();

  const Ballot& outcome = seat(team.front()).outcome;
  most = outcome.most;
  if (outcome.objector >= 0) return Error(outcome.code, outcome.objection.data(), outcome.blamed);
  if (outcome.dissent.rank < 0) return std::nullopt;
  return compare_statements(topology(), outcome.first, outcome.dissent);
}

/// Each host hears from every other directly, so that it can name the one that is silent.
Ballot HostsCall::poll_hosts(const Ballot& own) {
  const int rank = topology().rank();
  std::byte* table = area(rank, Area::arrived, 0);
  std::byte* sent = table + topology().host() * sizeof(Ballot);
  copy(reinterpret_cast<const std::byte*>(&own), sent, sizeof(Ballot));
  std::vector<Transfer> transfers;
  for (int host = 0; host < topology().host_count(); ++host) {
    if (host == topology().host()) continue;
    const int peer = topology().ranks_of(host).front();
    transfers.push_back({Direction::receive, peer, table + host * sizeof(Ballot), sizeof(Ballot)});
    transfers.push_back({Direction::send, peer, sent, sizeof(Ballot)});
  }
  await(post(std::move(transfers)));

  std::vector<Ballot> ballots(topology().host_count());
  copy(table, reinterpret_cast<std::byte*>(ballots.data()), ballots.size() * sizeof(Ballot));
  drain();
  for (const Ballot& next : std::span(ballots).subspan(1)) merge(ballots.front(), next);
  return ballots.front();
}

void HostsCall::agree(const SignatureFields& fields) {
  std::uint64_t unused = 0;
  if (const std::optional<Error> error = vote(state(fields), {}, unused)) throw Error(*error);
}

}  // namespace symmem::detail
