// How the ranks of all hosts compare their calls before any writes to the caller's memory.

#include <algorithm>
#include <string>
#include <tuple>

#include "group/failure/fault_text.hpp"
#include "group/group_state.hpp"
#include "group/hosts/hosts_call.hpp"
#include "support/errors.hpp"

namespace symmem::detail {
namespace {

template <std::size_t kSize>
void set_text(std::array<char, kSize>& room, std::string_view text) {
  text.copy(room.data(), kSize - 1);
}

/// Buffers and algorithms are each host's own affair.
bool are_alike(const RankSignature& first, const RankSignature& second) {
  const auto compared = [](const RankSignature& signature) {
    const SignatureFields& fields = signature.fields;
    return std::tie(fields.rejected, fields.operation, fields.type, fields.count, fields.op,
                    fields.root, fields.shape, signature.step);
  };
  return compared(first) == compared(second);
}

void merge(MergedSignatures& into, const MergedSignatures& next) {
  if (into.differing.rank < 0) {
    into.differing = are_alike(into.first, next.first) ? next.differing : next.first;
  }
  into.most = std::max(into.most, next.most);
  if (next.failed_rank >= 0 && (into.failed_rank < 0 || next.failed_rank < into.failed_rank)) {
    into.failed_rank = next.failed_rank;
    into.blamed = next.blamed;
    into.code = next.code;
    into.failure = next.failure;
  }
}

}  // namespace

std::optional<Error> compare_signatures(const Topology& topology, const RankSignature& first,
                                        const RankSignature& second) {
  if (are_alike(first, second)) return std::nullopt;
  const auto activity = [](const RankSignature& signature) {
    return signature.step[0] != 0 ? signature.step.data() : name_of(signature.fields.operation);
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

RankSignature HostsCall::state(SignatureFields fields, std::string_view step) const {
  fields.input = fields.output = kOrdinaryMemory;
  fields.rejected = hosts_.lanes[options_.lane].rejected;
  RankSignature signature{topology().rank(), fields};
  set_text(signature.step, step);
  return signature;
}

std::optional<Error> HostsCall::compare(const RankSignature& signature,
                                        const std::optional<Error>& failure, std::uint64_t& most) {
  const int rank = topology().rank();
  const std::vector<int>& team = topology().ranks_of(topology().host());
  MergedSignatures& own = rank_state(rank).merged = {.first = signature, .most = most};
  if (failure) {
    own.failed_rank = rank;
    own.blamed = failure->rank();
    own.code = failure->code();
    set_text(own.failure, failure->what());
  }
  meet();
  if (rank == team.front()) {
    MergedSignatures teams = own;
    for (const int other : std::span(team).subspan(1)) merge(teams, rank_state(other).merged);
    rank_state(rank).outcome = merge_hosts(teams);
  }
  meet();

  const MergedSignatures& outcome = rank_state(team.front()).outcome;
  most = outcome.most;
  if (outcome.failed_rank >= 0) return Error(outcome.code, outcome.failure.data(), outcome.blamed);
  if (outcome.differing.rank < 0) return std::nullopt;
  return compare_signatures(topology(), outcome.first, outcome.differing);
}

/// Each host hears from every other directly, so that it can name the one that is silent.
MergedSignatures HostsCall::merge_hosts(const MergedSignatures& own) {
  const int rank = topology().rank();
  std::byte* table = area(rank, Area::arrived, 0);
  std::byte* sent = table + topology().host() * sizeof(MergedSignatures);
  copy(reinterpret_cast<const std::byte*>(&own), sent, sizeof(MergedSignatures));
  std::vector<Transfer> transfers;
  for (int host = 0; host < topology().host_count(); ++host) {
    if (host == topology().host()) continue;
    const int peer = topology().ranks_of(host).front();
    transfers.push_back({Direction::receive, peer, table + host * sizeof(MergedSignatures),
                         sizeof(MergedSignatures)});
    transfers.push_back({Direction::send, peer, sent, sizeof(MergedSignatures)});
  }
  await(post(std::move(transfers)));

  std::vector<MergedSignatures> by_host(topology().host_count());
  copy(table, reinterpret_cast<std::byte*>(by_host.data()),
       by_host.size() * sizeof(MergedSignatures));
  drain();
  for (const MergedSignatures& next : std::span(by_host).subspan(1)) merge(by_host.front(), next);
  return by_host.front();
}

void HostsCall::agree(const SignatureFields& fields) {
  std::uint64_t unused = 0;
  if (const std::optional<Error> error = compare(state(fields), {}, unused)) throw Error(*error);
}

void conclude_across_hosts(GroupState& group, Duration timeout, std::string_view step,
                           const std::optional<Error>& failure) {
  std::optional<Error> verdict;
  try {
    // The comparison would wait for the same rank all over again.
    if (failure &&
        (failure->code() == ErrorCode::timeout || failure->code() == ErrorCode::peer_lost ||
         failure->code() == ErrorCode::aborted)) {
      throw Error(*failure);
    }
    HostsCall call = HostsCall::for_set_up(group, timeout);
    std::uint64_t unused = 0;
    verdict = call.compare(call.state({}, step), failure, unused);
  } catch (const Error& error) {
    group.supervisor->fail(error);
    group.supervisor->check("");
  }
  if (verdict) throw Error(*verdict);
}

}  // namespace symmem::detail
