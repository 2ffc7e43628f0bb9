#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <symmem/store.hpp>

#include "bootstrap/store_meeting.hpp"
#include "bootstrap/team.hpp"
#include "network/engine.hpp"

namespace symmem::detail {

/// How ranks that may be on different hosts trade short records while they form a group.
struct Directory {
  static constexpr std::size_t kRecordBytes = 1024;
  /// Completes transfers of host memory between the directory's ranks, or throws.
  using Transferer = std::function<void(std::span<const Transfer>)>;

  /// The store must outlive it.
  static Directory in_store(Store& store, const StoreJob& job, int rank, int size,
                            Duration timeout);
  static Directory in_team(const std::shared_ptr<Team>& team, Duration timeout);
  static Directory by_transfers(Transferer transfer_all, int rank, int size);
  /// Of all the ranks of an engine for host memory.
  static Directory on_engine(const std::shared_ptr<Engine>& engine, int size, int tag,
                             Duration timeout);

  /// Collective. Returns on all ranks, or throws what `action` threw on the lowest.
  void together(const std::function<void()>& action) const;

  int rank;
  int size;
  /// Collective. Every rank's record, by rank.
  std::function<std::vector<std::string>(const std::string&)> gather;
  /// For waits between the gathers: throws if a rank is known to be lost. May be empty.
  std::function<void()> while_waiting = {};
};

}  // namespace symmem::detail
