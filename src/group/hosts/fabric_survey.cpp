#include "group/hosts/fabric_survey.hpp"

#include <algorithm>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include <symmem/device/config.hpp>

#include "backend/choice.hpp"
#include "backend/fabric_trial.hpp"
#include "support/text.hpp"
#include "support/wire.hpp"

namespace symmem::detail {
namespace {

constexpr int kNoMachine = -1;

/// A fault in the options is left to the forming of the teams, which tells all ranks of it.
bool may_use_fabric(const Board* board, const GroupOptions& options) try {
  return board != nullptr && board->is_thread_safe && options.nccl_communicator == nullptr &&
         environment("SYMMEM_DISABLE_FABRIC").value_or("0") == "0" &&
         choose_backend(options.backend, options.device).entry->backend == Backend::cuda;
} catch (const Error&) {
  return false;
}

/// A machine joins the host of the earlier one that all its ranks have reached, if there is room.
Topology join_machines(const Topology& machines, const std::vector<int>& reached) {
  std::vector<int> host_of_machine;
  std::vector<std::string> names;
  std::vector<std::size_t> sizes;
  for (int machine = 0; machine < machines.host_count(); ++machine) {
    const std::vector<int>& ranks = machines.ranks_of(machine);
    const int other = reached[ranks.front()];
    const bool joins =
        other != kNoMachine &&
        std::ranges::all_of(ranks, [&](int rank) { return reached[rank] == other; }) &&
        sizes[host_of_machine[other]] + ranks.size() <= kMaxRanks;
    const int host = joins ? host_of_machine[other] : static_cast<int>(names.size());
    if (!joins) {
      names.push_back(machines.name_of(machine));
      sizes.push_back(0);
    } else if (!names[host].starts_with("the fabric of ")) {
      names[host].insert(0, "the fabric of ");
    }
    host_of_machine.push_back(host);
    sizes[host] += ranks.size();
  }
  std::vector<int> hosts;
  for (const int machine : machines.hosts()) hosts.push_back(host_of_machine[machine]);
  return {machines.rank(), std::move(hosts), std::move(names)};
}

}  // namespace

std::optional<FabricSurvey> survey_fabric(const Directory& directory, const Topology& machines,
                                          int label, const std::shared_ptr<Board>& board,
                                          std::span<const int> global_ranks,
                                          const GroupOptions& options) {
  const Device device = options.device;
  if (!device.is_cuda() || machines.host_count() == 1) return std::nullopt;
  const FabricOffer own =
      may_use_fabric(board.get(), options) ? offer_on_fabric(device) : FabricOffer();
  std::vector<int> labels;
  std::vector<std::string> handles;
  for (const std::string& record : directory.gather(encode(label, own.handle))) {
    decode(record, labels.emplace_back(), handles.emplace_back());
  }
  const auto has_handles = [&](int machine) {
    return std::ranges::none_of(machines.ranks_of(machine),
                                [&](int rank) { return handles[rank].empty(); });
  };
  if (std::ranges::all_of(handles, &std::string::empty)) return std::nullopt;

  // The nearest first, since a rack's machines tend to have consecutive ranks.
  int other = has_handles(machines.host()) ? machines.host() - 1 : kNoMachine;
  for (; other != kNoMachine; --other) {
    const int peer = machines.agent_for(machines.rank(), other);
    if (labels[peer] == label && has_handles(other) && can_map_from_fabric(device, handles[peer])) {
      break;
    }
  }
  std::vector<int> reached;
  for (const std::string& record : directory.gather(encode(other))) {
    decode(record, reached.emplace_back());
  }
  Topology joined = join_machines(machines, reached);
  if (joined.host_count() == machines.host_count()) return std::nullopt;

  Fabric fabric{board, {}, {}};
  std::map<int, std::string> by_global_rank;
  for (const int rank : joined.ranks_of(joined.host())) {
    fabric.machines.push_back(machines.hosts()[rank]);
    by_global_rank[global_ranks[rank]] = handles[rank];
  }
  // The peers take this rank's offer for a sign of life, so it lasts as long as its teams.
  fabric.is_gone = [device, by_global_rank, kept = own.memory](int global) {
    return is_gone_from_fabric(device, by_global_rank.at(global));
  };
  return FabricSurvey{std::move(joined), std::move(fabric)};
}

}  // namespace symmem::detail
