#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include <symmem/group.hpp>

#include "backend/backend.hpp"
#include "network/engine.hpp"
#include "protocol/lane.hpp"
#include "protocol/signature.hpp"

// What a group across hosts has besides its own host's team.
namespace symmem::detail {

class GroupState;

/// A lane's tags or queues at the engine: one for its collectives, and then those for its messages.
inline constexpr int kQueuesPerLane = 3;

/// The parts of a lane's scratch, each of which has two halves that rounds use in turn.
enum class Area : std::uint8_t {
  staged,   ///< What this rank gives.
  partial,  ///< This host's sums, on their way to other hosts.
  arrived,  ///< What other hosts have sent.
  shared,   ///< Results, for the ranks of this host to read.
};
inline constexpr std::size_t kAreas = 4;

/// A rank's side of a call, as it is compared across hosts.
struct RankSignature {
  int rank = -1;
  SignatureFields fields = {};
  /// Describes a set-up step; empty for a collective.
  std::array<char, 160> step = {};
};

/// What some ranks have to say, merged.
struct MergedSignatures {
  RankSignature first = {};
  /// One that differs from the first, if its rank is set.
  RankSignature differing = {};
  /// The greatest of their values.
  std::uint64_t most = 0;
  /// The lowest rank that reports an error, if any.
  int failed_rank = -1;
  int blamed = -1;
  ErrorCode code = {};
  std::array<char, 512> failure = {};
};

/// One rank's words in host memory that its team shares.
struct alignas(kLinePair) RankState {
  std::uint64_t meetings;
  /// The rank of another host that it waits for, plus 1; else 0.
  std::uint32_t awaited;
  MergedSignatures merged;
  /// All hosts' by_host merged; written by a host's first rank.
  MergedSignatures outcome;
};

struct HostsLane {
  /// Set-up steps use lane 0 too, whichever thread calls on it.
  std::mutex mutex;
  std::atomic<std::uint32_t> rejected = 0;
  std::atomic<std::uint32_t> messages_rejected = 0;
  /// A group of this rank alone, for local work; formed at first use.
  std::optional<Group> self_group;
};

struct Hosts {
  /// Where a rank's transfers go.
  struct Address {
    int peer = 0;
    int first_tag = 0;
  };

  /// Collective on one host. Maps the scratch and the rank_states.
  explicit Hosts(GroupState& group);

  [[nodiscard]] std::byte* area(int place, int lane, Area which, std::size_t round) const noexcept {
    const std::size_t index = (lane * kAreas + static_cast<std::size_t>(which)) * 2 + round % 2;
    return scratch->peers[place] + index * area_bytes;
  }
  [[nodiscard]] RankState& rank_state(int place, int lane) const noexcept {
    return reinterpret_cast<RankState*>(rank_states->peers[place])[lane];
  }

  std::size_t area_bytes;
  std::shared_ptr<const Mapping> scratch;
  std::shared_ptr<const Mapping> rank_states;
  std::vector<HostsLane> lanes;
  /// Null once the group is closed.
  std::shared_ptr<Engine> engine;
  std::string_view engine_name;
  /// By rank.
  std::vector<Address> addresses;
  std::vector<int> global_ranks;
};

}  // namespace symmem::detail
