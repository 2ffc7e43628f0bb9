#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include <symmem/export.hpp>
#include <symmem/types.hpp>

#include "bootstrap/yielder.hpp"

// All that symmem asks of a network: to enqueue batches of sends and receives. Sums, deadlines and
// checks stay on our side.
namespace symmem::detail {

enum class Direction : bool { receive, send };

/// Transfers from one rank to another with one tag pair up in order, and have equal sizes.
struct Transfer {
  Direction direction;
  int peer;
  std::byte* data;
  std::size_t bytes;
  /// One that the receiver has reserved.
  int tag = 0;
};

struct BatchState {
  /// How many of the first transfers are complete.
  std::size_t finished = 0;
  /// Why the next never will be; empty if it may.
  std::string failure = {};
};

/// Transfers that are under way. Destroying it gives up on them, and never waits for a peer.
class SYMMEM_API Batch {
 public:
  virtual ~Batch() = default;
  /// Makes progress, without waiting.
  virtual BatchState poll() = 0;
  /// Between two polls.
  virtual void rest(std::uint64_t waited_ns) { rest_or_yield(waited_ns); }
};

class SYMMEM_API Engine {
 public:
  /// `own_address` is what the others give as Transfer::peer for this rank.
  Engine(std::string_view engine_name, int own_address, int first_tag) noexcept
      : name(engine_name), address(own_address), next_tag_(first_tag) {}
  virtual ~Engine() = default;

  /// `queue` is the tag of this rank's receives; one thread at a time uses it. `memory` owns what
  /// the transfers touch, and is kept for as long as they might, if need be for ever.
  virtual std::unique_ptr<Batch> start(int queue, std::span<const Transfer> transfers,
                                       std::shared_ptr<const void> memory) = 0;

  /// The first of `count` tags that this rank has not used.
  int reserve_tags(int count) noexcept { return next_tag_.fetch_add(count); }

  const std::string_view name;
  const int address;
  /// Whether a long send can end before all of it has left.
  bool needs_receipts = false;

 private:
  std::atomic<int> next_tag_;
};

/// A Store that is also this brings its framework's own means of communication.
class SYMMEM_API EngineSource {
 public:
  virtual ~EngineSource() = default;
  /// Collective, once the ranks have met on one host. An ncclComm_t for the nccl backend, or null.
  /// Its owner may destroy it at any time outside a set-up step.
  virtual void* lend_communicator() = 0;
  /// Collective. An engine for host memory. No other group has the name `job`. Null if it has none
  /// after all.
  virtual std::shared_ptr<Engine> open_engine(const std::string& job, int rank, int size,
                                              Duration timeout) = 0;
  /// This process's rank in the framework's whole job, if it says.
  virtual std::optional<int> world_rank() = 0;
  /// See Board::await.
  virtual void await(const std::function<void()>& wait) noexcept = 0;
};

/// For memory that an engine may still write to.
inline void keep_for_ever(std::shared_ptr<const void> memory) noexcept {
  struct Kept {
    std::shared_ptr<const void> memory;
    const Kept* earlier;
  };
  static std::atomic<const Kept*> last = nullptr;
  if (auto* kept = new (std::nothrow) Kept{std::move(memory), nullptr}) {
    kept->earlier = last.exchange(kept);
  }
}

}  // namespace symmem::detail
