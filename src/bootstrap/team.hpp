#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <symmem/error.hpp>
#include <symmem/store.hpp>
#include <symmem/types.hpp>

#include "bootstrap/shm/membership.hpp"
#include "support/unique_fd.hpp"

namespace symmem::detail {

class ThreadHub;
struct Fabric;
struct Launch;
struct Meeting;

/// For any use of a group in a child of the process that formed it.
[[noreturn]] void reject_forked_copy(std::string_view action);

struct Message {
  std::string bytes = {};
  /// Reaches peers in other processes as a descriptor of their own. Not across machines.
  std::shared_ptr<const UniqueFd> descriptor = {};
  /// Reaches peers only in a team of threads.
  std::shared_ptr<void> object = {};
};

/// The rounds of one collective set-up step. See Team::run_step.
class Step {
 public:
  virtual ~Step() = default;
  /// Every rank's message, by rank; this rank's own comes back as it was given.
  virtual std::vector<Message> gather(const Message& message) = 0;
};

struct StepOptions {
  /// For each round.
  Duration timeout = {};
  /// How far this rank's program has come: any count that grows alike on all ranks. A step that a
  /// peer gave up on at a smaller position is one that this rank skipped, and is passed over.
  std::uint64_t position = 0;
  /// What else tells steps of one name apart, such as a size. A step with other terms, for which a
  /// peer had stopped waiting, is passed over too.
  std::uint64_t terms = 0;
  /// Polls before a wait gives up the core.
  std::uint32_t spins = 0;
  /// Called every few milliseconds while the first round waits; may throw to end the step.
  std::function<void()> while_waiting = {};
};

struct JoinOptions {
  Duration timeout = {};
  std::string name = {};
};

/// A group's control plane: how its ranks exchange set-up messages and learn of each other's fate.
/// No data and no collective passes through it.
class Team {
 public:
  static constexpr std::size_t kNoteBytes = 20480;

  static std::unique_ptr<Team> from_environment(const JoinOptions& options);
  static std::unique_ptr<Team> from_launch(const Launch& launch, const JoinOptions& options);
  static std::unique_ptr<Team> from_store(Store& store, int rank, int size,
                                          const JoinOptions& options);
  /// For ranks that have agreed on a unique name already. There is one for each global rank.
  /// See Meeting for `while_waiting`.
  static std::unique_ptr<Team> from_job(std::string job, int rank, std::vector<int> global_ranks,
                                        Duration timeout, std::function<void()> while_waiting);
  /// The same for ranks that may be on several machines. The meeting's key is the unique name.
  static std::unique_ptr<Team> on_fabric(Fabric fabric, const Meeting& meeting,
                                         std::vector<int> global_ranks);
  static std::shared_ptr<ThreadHub> make_hub(int size);
  static std::unique_ptr<Team> from_threads(const std::shared_ptr<ThreadHub>& hub, int rank,
                                            const JoinOptions& options);
  /// Collective among `ranks` alone. Works after a failure or a death in this team.
  [[nodiscard]] std::unique_ptr<Team> subteam(std::span<const int> ranks, Duration timeout) const;
  /// Throws if `rank` has died or left, and so cannot join a new group. The error calls it by its
  /// numbers in this team's whole group and in the new one.
  void check_can_join(int rank, int parent_rank, int new_rank) const;
  /// See Membership::take. It too works after a failure or a death.
  Membership::Outcome agree_on_members(bool says_yes, Duration timeout);

  /// Leaves; never waits for a peer. In a forked child it leaves the parent's membership alone.
  ~Team();

  [[nodiscard]] int rank() const noexcept;
  [[nodiscard]] int size() const noexcept;
  [[nodiscard]] std::span<const int> global_ranks() const noexcept;
  /// Whether all ranks are threads of one hub, so that Message::object arrives.
  [[nodiscard]] bool is_threads() const noexcept;
  /// Then what a rank knows of its peers comes through a store, and may be a moment old.
  [[nodiscard]] bool spans_machines() const noexcept;

  /// Runs `body` as one collective step, which returns on all ranks or throws on all: whatever one
  /// rank's body throws reaches the others, with its code and that rank's number. Ranks pair their
  /// steps in order, and steps with different names mismatch. After a throw the team is still
  /// usable, unless a peer is lost or stalls once all have arrived; then this rank has failed.
  void run_step(std::string_view name, const StepOptions& options,
                const std::function<void(Step&)>& body);

  /// Whether the rank has died, left or failed. A load from shared memory.
  [[nodiscard]] bool is_gone(int rank) const noexcept;
  /// Whether the rank's process ended, other than by a normal exit, without leaving.
  [[nodiscard]] bool has_died(int rank) const noexcept;
  /// A normal exit counts as leaving.
  [[nodiscard]] bool has_left(int rank) const noexcept;
  /// Why a rank is gone: the error that it announced, or peer_lost.
  [[nodiscard]] Error why_gone(int rank) const;
  /// The error that the rank announced, if it did.
  [[nodiscard]] std::optional<Error> failure_of(int rank) const;
  /// Makes this rank gone for its peers, and ends a step that it waits in. The first error wins.
  /// Safe from any thread.
  void announce_failure(const Error& error) noexcept;
  /// Makes this rank gone for its peers, and stops calling the watcher. Idempotent.
  void leave() noexcept;

  /// Has the team's monitor thread call `tick` every few milliseconds, and at once when it finds a
  /// peer dead, until leave().
  void watch(std::function<void()> tick);

  /// kNoteBytes of shared memory per rank, zero at first and cache-line aligned, for the layers
  /// above. Only its owner writes it.
  [[nodiscard]] std::byte* notes(int rank) const noexcept;
  /// Across machines the peers have copies of this rank's notes, which are renewed before each
  /// round of a step, and soon after this.
  void publish_notes() const noexcept;

 private:
  struct State;
  explicit Team(std::unique_ptr<State> state) noexcept;
  std::unique_ptr<State> state_;
};

}  // namespace symmem::detail
