#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <vector>

#include <symmem/group.hpp>

#include "memory/residence.hpp"

namespace symmem::detail {

class GroupState;
class PoolSegment;

/// Gives a group's memory back, and obtains it again at the same addresses.
///
/// What the protocols remember is put back as it was, so epochs, pending signals and messages that
/// have been sent go on as if nothing had happened, and graphs need not know.
class Suspension {
 public:
  /// `obstacle` is BackendEntry::why_no_suspension.
  Suspension(GroupState& group, std::string_view obstacle) noexcept
      : group_(group), obstacle_(obstacle) {}

  /// While it lives, the ranges of pools that it gives keep their contents, whatever the caller
  /// asks.
  using Preserver = std::function<Ranges(bool has_half_calls)>;
  void add(const std::shared_ptr<const Preserver>& preserver);

  /// For a call that leaves data in the peers' memory until a later one. It counts for all ranks,
  /// and for good, since a graph may repeat it unseen. Relaxed: the caller orders it with
  /// suspend().
  void note_half_call() noexcept { has_half_calls_.store(true, std::memory_order_relaxed); }

  // Collective.
  void suspend(Contents contents, const Options& options);
  void resume(const Options& options);

  /// Local, for a group that will never resume: buffers outlive it, so they get their memory back.
  void abandon();
  /// The same, but a buffer for which there is none goes without until its next rendezvous.
  void try_to_abandon() noexcept;

 private:
  /// A segment, for as long as the group is suspended.
  struct Part {
    /// One of the two. A pool may release its segment meanwhile.
    std::weak_ptr<PoolSegment> pooled;
    std::shared_ptr<Residence> scratch;
    std::shared_ptr<Residence::Claim> claim;
    Residence::Terms terms;

    /// Calls `action(residence, bytes in use)`, if the segment is still there.
    template <class Action>
    void visit(Action action) const;
  };

  [[nodiscard]] std::unique_lock<std::mutex> take_turn(std::string_view action);
  void check_is_possible(Contents contents) const;
  /// Collective. Waits for this rank's work, or gives a rank whose requests do not end.
  std::optional<int> come_to_rest(Step& step) const;
  [[nodiscard]] Ranges preserved_ranges(Step& step);
  [[nodiscard]] std::vector<Part> list_parts(Step& step, Contents contents);
  void give_back();

  GroupState& group_;
  const std::string_view obstacle_;
  std::atomic<bool> has_half_calls_ = false;
  /// Held through all steps of a call.
  std::mutex call_mutex_;
  /// Guards the rest. Never held while waiting for a peer.
  std::mutex mutex_;
  std::vector<std::weak_ptr<const Preserver>> preservers_;
  std::vector<Part> parts_;
};

}  // namespace symmem::detail
