#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "api/hosts/hosts.hpp"
#include "network/topology.hpp"
#include "protocol/call.hpp"

namespace symmem::detail {

/// The steps that one rank's call across hosts is made of. The calling thread drives them, also on
/// a GPU, where it enqueues the copies and sums and waits for them. Ranks are the whole group's.
/// After a step has thrown, the group must be failed.
class HostsCall {
 public:
  HostsCall(GroupState& group, const Options& options, Traffic traffic);

  [[nodiscard]] const Topology& topology() const noexcept;
  [[nodiscard]] std::size_t area_bytes() const noexcept { return hosts_.area_bytes; }
  /// Of a rank on this host.
  [[nodiscard]] std::byte* area(int rank, Area which, std::size_t round) const noexcept;
  [[nodiscard]] const Options& options() const noexcept { return options_; }
  [[nodiscard]] const Group& solo() const;

  // With all ranks.

  [[nodiscard]] Statement state(SignatureFields fields, std::string_view step = {}) const;
  /// A barrier at which the ranks compare their statements, and learn of any `objection`. Returns
  /// what all must then throw, if anything, and leaves the greatest of their values in `most`.
  [[nodiscard]] std::optional<Error> vote(const Statement& statement,
                                          const std::optional<Error>& objection,
                                          std::uint64_t& most);
  /// A vote on a signature alone, which throws.
  void agree(const SignatureFields& fields);

  /// A barrier of this host's ranks, after their queued work.
  void meet();

  // With the engine. Transfers lie in the scratch, and their tags are filled in here.

  /// Starts them once the queued work has ended. Returns what to pass to await().
  std::size_t post(std::vector<Transfer> transfers);
  /// Waits for that batch and all before it.
  void await(std::size_t ticket);

  // Local, in stream order.

  void copy(const std::byte* from, std::byte* to, std::size_t bytes) const;
  /// Combines any number of arrays, in order. It may overwrite the first.
  void fold(std::span<std::byte* const> sources, std::byte* to, std::size_t bytes, DataType type,
            ReduceOp op) const;
  /// See convert_array. Equal types with a divisor of 1 make it a copy.
  void convert(const std::byte* from, DataType type, std::byte* to, Conversion conversion,
               std::size_t count) const;
  /// Waits for the queued work.
  void drain() const;

 private:
  struct Posted {
    std::unique_ptr<Batch> batch;
    /// By transfer.
    std::vector<int> ranks;
    std::size_t finished = 0;
  };

  [[nodiscard]] Seat& seat(int rank) const noexcept;
  [[nodiscard]] Ballot poll_hosts(const Ballot& own);
  void make_progress();
  void check_health() const;
  [[nodiscard]] Error silence_of(std::span<const int> ranks) const;
  [[nodiscard]] std::span<const int> suspects() const;
  void launch(Call work, std::span<std::byte* const> sources) const;

  GroupState& group_;
  Hosts& hosts_;
  Options options_;
  Traffic traffic_;
  Duration timeout_;
  std::unique_lock<std::mutex> lock_;
  std::deque<Posted> pending_;
  std::size_t posted_ = 0;
};

/// For a call on lane 0 that waits for none of the caller's streams.
Options set_up_options(const GroupState& group, Duration timeout);

/// The error for two statements, unless they are alike.
std::optional<Error> compare_statements(const Topology& topology, const Statement& first,
                                        const Statement& second);

}  // namespace symmem::detail
