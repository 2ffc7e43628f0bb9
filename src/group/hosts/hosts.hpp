#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <symmem/buffer.hpp>
#include <symmem/device/watch.hpp>

#include "backend/backend.hpp"
#include "bootstrap/board/bulletin.hpp"
#include "network/nccl_engine.hpp"

// What a group across hosts has besides its own host's team.
namespace symmem::detail {

class GroupState;
class Lookout;

/// A lane's tags or queues at the engine. Messages that share a queue go all up or all down the
/// ranks, so they never wait in a circle. On a GPU those with tags are matched by the host, and the
/// others are in a stream; host memory has only the first two.
enum class Queue : std::uint8_t { collectives, tagged_up, tagged_down, up, down };
inline constexpr int kQueuesPerLane = 5;

/// The parts of a lane's scratch. Rounds use an area's buffers in turn.
enum class Area : std::uint8_t {
  letters,   ///< See pass_letters.
  staged,    ///< What this rank gives.
  partial,   ///< This host's sums, on their way to other hosts.
  arrived,   ///< What other hosts have sent.
  shared,    ///< Results, for the ranks of this host to read.
  messages,  ///< What a GPU's queues `up` and `down` have received.
};

/// How long a rank that only knows that something is wrong waits for one that knows what.
inline constexpr std::chrono::milliseconds kTimeForNews{500};

/// For a wait behind one that has `timeout`, and knows better whom to blame.
inline Duration with_time_for_news(Duration timeout) noexcept {
  return timeout + std::min<Duration>(2 * kTimeForNews, Duration::max() - timeout);
}

class Hosts {
 public:
  /// Where a rank's transfers go.
  struct Address {
    int peer = 0;
    int first_tag = 0;
  };
  struct Lane {
    /// For its queue of collectives, which set-up steps use too, whichever thread calls on it.
    std::mutex mutex;
    std::atomic<std::uint32_t> messages_rejected = 0;
    /// Copies of inputs that graphs send.
    std::vector<Buffer<std::byte>> captured;
  };

  /// Collective on one host. Maps the scratch.
  explicit Hosts(GroupState& owner);
  ~Hosts();
  /// Ends the transfers that nothing waits for. See StreamEngine::close.
  void close(Duration patience) const noexcept;

  [[nodiscard]] std::byte* area(int place, int lane, Area which, std::size_t round) const noexcept;
  [[nodiscard]] int queue_of(int lane, Queue queue) const noexcept;
  /// Holds the lane's queue of collectives.
  [[nodiscard]] std::unique_lock<std::mutex> take_turn(int lane);
  /// Gives transfers between the group's ranks their addresses and tags. Returns their ranks.
  std::vector<int> address(int lane, std::vector<Transfer>& transfers) const;
  /// Between this rank and the others of `ranks`, for a table with a letter of each.
  [[nodiscard]] std::vector<Transfer> letter_transfers(std::span<const int> ranks,
                                                       std::byte* table) const;

  /// Waits in this thread, and throws unless all transfers end. `ranks` are as address() gave them.
  void await(Batch& batch, std::span<const int> ranks, Duration timeout) const;
  /// Collective among `ranks`, in its turn among lane 0's collectives: the record of each, for a
  /// set-up step. A failure fails the group.
  std::vector<std::string> gather(std::span<const int> ranks, std::string_view step,
                                  const std::string& record, Duration timeout);
  /// Ends a set-up step that each host has taken, on all with the same outcome: it throws
  /// `failure`, or another host's, or that hosts differ in `step`.
  void conclude(const StepOptions& options, const std::string& step,
                const std::optional<Error>& failure);

  [[nodiscard]] Error silence_of(std::span<const int> ranks, Duration timeout) const;
  /// What the engine has said of transfers with those ranks.
  [[nodiscard]] Error loss_of(std::span<const int> ranks, std::string_view reason) const;
  /// The group's first failure, if that is known soon, and otherwise `guess`.
  [[nodiscard]] Error news_or(const Error& guess) const;
  /// Nothing if the fault is this host's own affair.
  [[nodiscard]] std::optional<Error> explain(const device::detail::Fault& fault) const;

  GroupState& group;
  const std::size_t area_bytes;
  const std::size_t letter_bytes;
  std::shared_ptr<const Mapping> scratch;
  std::vector<Lane> lanes;
  /// Each host's first rank.
  std::vector<int> leaders;
  /// For host memory, null once the group is closed.
  std::shared_ptr<Engine> engine;
  /// The same on a GPU, and otherwise null.
  StreamEngine* stream_engine = nullptr;
  std::string_view engine_name;
  /// By rank.
  std::vector<Address> addresses;
  std::vector<int> global_ranks;
  /// Null if the group has no store that it may keep.
  std::shared_ptr<Board> board;
  std::unique_ptr<Bulletin> bulletin;
  /// No other group has this name on the board.
  std::string job;
  std::unique_ptr<Lookout> lookout;

 private:
  [[nodiscard]] std::string name_hosts(std::span<const int> ranks) const;

  std::size_t letters_bytes_;
  std::size_t lane_bytes_;
  /// They end with the scratch, but stay in a suspension: a resume that fails must say so.
  std::byte* set_up_letters_ = nullptr;
};

}  // namespace symmem::detail
