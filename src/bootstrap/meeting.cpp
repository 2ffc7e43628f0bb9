#include "bootstrap/meeting.hpp"

#include <algorithm>
#include <vector>

#include "support/errors.hpp"
#include "support/text.hpp"

namespace symmem::detail {

void check_member(int rank, int size) {
  if (rank < 0 || rank >= size) {
    reject("rank ", rank, " is not in a group of ", size, "; use 0 to ", size - 1);
  }
}

void check_group_name(const std::string& name) {
  constexpr std::size_t kLongestName = 1024;
  if (name.size() <= kLongestName) return;
  reject("a group's name has at most ", kLongestName, " bytes, not ", name.size());
}

int place_in_subgroup(std::span<const int> ranks, int rank, int size) {
  std::vector<int> members(ranks.begin(), ranks.end());
  std::ranges::sort(members);
  for (const int member : members) check_member(member, size);
  if (const auto twice = std::ranges::adjacent_find(members); twice != members.end()) {
    reject("a subgroup lists rank ", *twice, " twice; list each rank once");
  }
  const auto own = std::ranges::find(ranks, rank);
  if (own == ranks.end()) {
    reject("rank ", rank, " is not in the subgroup that it asks for; only members form it");
  }
  return static_cast<int>(own - ranks.begin());
}

std::string world_size_terms(int size) {
  return concat("a world size of ", size);
}

Error absence_error(std::span<const int> absent, Duration timeout) {
  return {ErrorCode::timeout,
          concat(kJoinStep, ": ", format_ranks(absent), " did not arrive within ",
                 format_duration(timeout),
                 "; every rank must form the same group, as one user on one host and in one "
                 "network namespace; if ranks are just slow to start, raise SYMMEM_TIMEOUT"),
          absent.front()};
}

Error death_error(int rank) {
  return {ErrorCode::peer_lost,
          concat(kJoinStep, ": rank ", rank, " died before all ranks had arrived"), rank};
}

Error duplicate_error(int rank) {
  return {ErrorCode::mismatch,
          concat(kJoinStep, ": rank ", rank,
                 " is claimed twice; give each member its own rank, list a subgroup's ranks in "
                 "one order everywhere, and name groups that form at the same time differently"),
          rank};
}

Error disagreement_error(int rank, std::string_view terms, int other,
                         std::string_view other_terms) {
  return {ErrorCode::mismatch,
          concat(kJoinStep, ": rank ", rank, " has ", terms, ", but rank ", other, " has ",
                 other_terms, "; all ranks must have the same"),
          other};
}

}  // namespace symmem::detail
