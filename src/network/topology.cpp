#include "network/topology.hpp"

#include <sys/utsname.h>

#include <map>
#include <sstream>
#include <utility>

#include <symmem/device/config.hpp>

#include "bootstrap/board/directory.hpp"
#include "bootstrap/meeting.hpp"
#include "bootstrap/socket/abstract_socket.hpp"
#include "support/errors.hpp"
#include "support/system.hpp"
#include "support/text.hpp"
#include "support/wire.hpp"

namespace symmem::detail {
namespace {

struct Introduction {
  std::string terms;
  /// Names the socket that the rank listens at.
  std::string id;
  /// For messages only.
  std::string machine;
  int label = 0;
};

std::string machine_name() {
  utsname system{};
  return ::uname(&system) == 0 ? system.nodename : "";
}

}  // namespace

Topology::Topology(int rank, std::vector<int> hosts, std::vector<std::string> names)
    : rank_(rank), hosts_(std::move(hosts)), names_(std::move(names)), members_(names_.size()) {
  for (int member = 0; member < size(); ++member) {
    places_.push_back(static_cast<int>(members_[hosts_[member]].size()));
    members_[hosts_[member]].push_back(member);
  }
}

Topology Topology::one_host(int rank, int size) {
  return {rank, std::vector<int>(size), {machine_name()}};
}

std::string Topology::describe(int host) const {
  return concat("host ", host, " (", names_[host], ": ", format_ranks(members_[host]), ')');
}

Error Topology::restate(const Error& error) const {
  const std::vector<int>& ranks = members_[host()];
  if (host_count() == 1 || error.rank() < 0 || error.rank() >= std::ssize(ranks)) return error;
  return {error.code(),
          concat(error.what(), ". This counts ranks from 0 within ", describe(host())),
          ranks[error.rank()]};
}

std::optional<int> team_label(int rank) {
  constexpr const char* kVariable = "SYMMEM_TEAMS";
  const std::optional<std::string> text = environment(kVariable);
  if (!text) return std::nullopt;
  std::vector<int> labels;
  std::istringstream list(*text);
  for (std::string entry; std::getline(list, entry, ',');) {
    labels.push_back(static_cast<int>(parse_integer(entry, kVariable, 0, 1'000'000)));
  }
  return labels[rank % labels.size()];
}

Survey survey_hosts(const Directory& directory, int label, const std::string& terms) {
  const std::string id = random_id();
  const UniqueFd listener = listen_at(socket_name(id, 0));
  std::vector<Introduction> ranks;
  for (const std::string& record : directory.gather(
           encode(concat("symmem " SYMMEM_VERSION ", ", terms), id, machine_name(), label))) {
    Introduction& next = ranks.emplace_back();
    decode(record, next.terms, next.id, next.machine, next.label);
    if (next.terms == ranks.front().terms) continue;
    throw disagreement_error(0, ranks.front().terms, static_cast<int>(ranks.size()) - 1,
                             next.terms);
  }

  int first = 0;
  while (first < directory.rank &&
         (ranks[first].label != label || !connect_to(socket_name(ranks[first].id, 0)))) {
    ++first;
  }

  struct Filling {
    int host = 0;
    int ranks = 0;
  };
  std::map<std::string, Filling> by_first_rank;
  std::vector<int> hosts;
  std::vector<std::string> names;
  for (const std::string& record : directory.gather(encode(first))) {
    Filling& filling = by_first_rank[record];
    // A machine with more ranks than can map each other counts as several hosts.
    if (filling.ranks++ % kMaxRanks == 0) {
      filling.host = static_cast<int>(names.size());
      names.push_back(ranks[hosts.size()].machine);
    }
    hosts.push_back(filling.host);
  }
  return {{directory.rank, std::move(hosts), std::move(names)}, ranks.front().id};
}

}  // namespace symmem::detail
