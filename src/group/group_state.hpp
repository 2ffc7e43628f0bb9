#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <symmem/group.hpp>

#include "backend/choice.hpp"
#include "bootstrap/team.hpp"
#include "exec/executor.hpp"
#include "group/failure/supervisor.hpp"
#include "group/hosts/hosts.hpp"
#include "group/lanes.hpp"
#include "group/requests/progress.hpp"
#include "group/suspension.hpp"
#include "group/tuning.hpp"
#include "memory/pad_arena.hpp"
#include "memory/pool_state.hpp"
#include "memory/registered_pools.hpp"
#include "memory/symmetric_space.hpp"
#include "memory/window_cache.hpp"
#include "network/topology.hpp"
#include "protocol/operations.hpp"
#include "runtime/nvtx.hpp"
#include "support/log.hpp"

namespace symmem::detail {

class SideStreams;

/// The options' timeout, else SYMMEM_TIMEOUT, else the default.
Duration resolve_timeout(const GroupOptions& options);

/// What a set-up step is about, besides its name.
struct SetUpTerms {
  std::optional<std::size_t> bytes = {};
  std::string_view text = {};
  /// Whether the body itself decides what it can do during a graph capture.
  bool allows_capture = false;
  /// Whether it can do without the group's memory.
  bool allows_suspension = false;
};

/// Everything that one rank's group owns. Across hosts, all but `topology` and `hosts` is about the
/// team of this rank's host, and calls ranks by their places in that.
class GroupState {
 public:
  /// Collective. The state outlives its last reference until its queued calls have ended. A group
  /// that comes from a `parent` keeps its tuning table, whatever has become of the file.
  /// Where links fail it forms a group of several teams, or with a `layout` throws BrokenLinks.
  static std::shared_ptr<GroupState> form(std::unique_ptr<Team> members, GroupOptions chosen,
                                          std::optional<Topology> layout = std::nullopt,
                                          const GroupState* parent = nullptr);
  /// Collective among those of this host's ranks.
  [[nodiscard]] std::shared_ptr<GroupState> form_part(std::span<const int> places,
                                                      GroupOptions chosen) const;

  GroupState(const GroupState&) = delete;
  GroupState& operator=(const GroupState&) = delete;
  ~GroupState();

  [[nodiscard]] const Runtime& runtime() const noexcept { return executor->runtime(); }

  /// What a wait needs, with the call's timeout or else the group's. Throws if that is not
  /// positive.
  [[nodiscard]] device::Watch watch(const Options& call) const {
    return {&executor->health(), lanes->fault_flags(),
            static_cast<std::uint64_t>(timeout(call).count()), executor->spins(),
            options.device.is_cuda()};
  }

  /// Runs `body` as a collective set-up step, and then `commit`, if it succeeded on all ranks.
  /// The body compares what one host's ranks ask for; other hosts are shown the terms.
  void set_up(std::string_view action, const Options& call, const std::function<void(Step&)>& body,
              const std::function<void()>& commit, const SetUpTerms& terms = {});
  /// Registers the new segments of a pool whose registration is local. Meets no peer.
  void sync_local_pool(const PoolState& grown);

  /// The place of one of the whole group's ranks. Throws unless that is on this host.
  [[nodiscard]] int place_to_reach(std::string_view action, int peer) const {
    return !hosts && peer >= 0 && peer < size ? peer : look_up_place(action, peer);
  }
  /// Team::why_gone, in the whole group's numbers.
  [[nodiscard]] Error why_gone(int place) const;

  /// Counts a refused call in its lane's order, so that this rank's next call is never paired with
  /// a peer's current one. Never waits.
  void count_rejection(Scope scope, const Options& call);

  void check_belongs(const PoolState& candidate) const;
  void wait_for_queued_calls() const;
  /// An interruption fails the group, which ends its kernels.
  void wait_for(QueuedWork& work) const;
  void close();

  // In order of dependence: each may refer to those before it.
  const std::unique_ptr<Team> team;
  const int rank;
  const int size;
  const Topology topology;
  /// The topology's, where the hot paths find them at once.
  const int world_rank = topology.rank();
  const int world_size = topology.size();
  const nvtx::Profiler* const profiler = nvtx::find_profiler();
  Log log;
  /// With the backend and the timeout filled in.
  GroupOptions options;
  std::string backend_reason;
  std::unique_ptr<Mapper> mapper;
  std::unique_ptr<ScratchAllocator> allocator;
  std::unique_ptr<Executor> executor;
  std::unique_ptr<Lanes> lanes;
  /// As a FlightRecord names it.
  std::uint64_t forming_thread = 0;
  std::shared_ptr<PoolState> pool;
  std::unique_ptr<PadArena> pads;
  std::shared_ptr<SymmetricSpace> space;
  std::shared_ptr<RegisteredPools> registered_pools;
  std::shared_ptr<WindowCache> windows;
  std::unique_ptr<Supervisor> supervisor;
  std::unique_ptr<Suspension> suspension;
  std::shared_ptr<Progress> progress = std::make_shared<Progress>(*this);
  /// Null on the host. The progress owns it.
  SideStreams* side_streams = nullptr;
  /// Null on one host.
  std::unique_ptr<Hosts> hosts;
  /// Set once that is complete, for the threads that run by then.
  std::atomic<Lookout*> lookout = nullptr;
  Tuning tuning;
  Site site = Site::host;
  device::detail::PlainLinks plain_links = {};

 private:
  GroupState(std::unique_ptr<Team> members, GroupOptions chosen, std::optional<Topology> layout);
  [[nodiscard]] std::vector<BackendChoice> agree_on_options(Step& step);
  void build(Step& step, const BackendChoice& choice, const GpuLinks& links);
  [[nodiscard]] int look_up_place(std::string_view action, int peer) const;
  bool acknowledge_expiry();
  [[nodiscard]] SymmetricSpace::Guards space_guards() const;
  static void destroy(GroupState* state) noexcept;

  [[nodiscard]] Duration timeout(const Options& call) const {
    if (!call.timeout) return timeout_;
    if (call.timeout->count() <= 0) reject_timeout();
    return *call.timeout;
  }
  [[noreturn]] static void reject_timeout();

  Duration timeout_;
  std::mutex set_up_mutex_;
};

}  // namespace symmem::detail
