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

#include "group/hosts/hosts.hpp"
#include "network/topology.hpp"
#include "protocol/call.hpp"
#include "protocol/common.hpp"

namespace symmem::detail {

/// The steps that one rank's call across hosts is made of. The calling thread drives them, also on
/// a GPU, where it enqueues the copies and sums and waits for them. Ranks are the whole group's.
/// After a step has thrown, the group must be failed.
class HostsCall {
 public:
  HostsCall(GroupState& group, const Options& options);
  /// One that takes its turn on lane 0, and waits for none of the caller's streams.
  static HostsCall for_set_up(GroupState& group, Duration timeout);

  [[nodiscard]] const Topology& topology() const noexcept;
  [[nodiscard]] std::size_t area_bytes() const noexcept { return hosts_.area_bytes; }
  /// Of a rank on this host.
  [[nodiscard]] std::byte* area(int rank, Area which, std::size_t round) const noexcept;
  [[nodiscard]] const Options& options() const noexcept { return options_; }
  [[nodiscard]] const Group& self_group() const;

  // With all ranks.

  [[nodiscard]] RankSignature state(SignatureFields fields, std::string_view step = {}) const;
  /// A barrier at which the ranks compare their signatures, and learn of any `failure`. Returns
  /// what all must then throw, if anything, and leaves the greatest of their values in `most`.
  [[nodiscard]] std::optional<Error> compare(const RankSignature& signature,
                                             const std::optional<Error>& failure,
                                             std::uint64_t& most);
  /// compare() on a signature alone, which throws.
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

  [[nodiscard]] RankState& rank_state(int rank) const noexcept;
  [[nodiscard]] MergedSignatures merge_hosts(const MergedSignatures& own);
  void make_progress();
  void check_health() const;
  [[nodiscard]] Error silence_of(std::span<const int> ranks) const;
  [[nodiscard]] std::span<const int> suspects() const;
  void launch(const Protocol& protocol, Call work, std::span<std::byte* const> sources) const;

  GroupState& group_;
  Hosts& hosts_;
  Options options_;
  Duration timeout_;
  std::unique_lock<std::mutex> lock_;
  std::deque<Posted> pending_;
  std::size_t posted_ = 0;
};

/// The error for two signatures, unless they are alike.
std::optional<Error> compare_signatures(const Topology& topology, const RankSignature& first,
                                        const RankSignature& second);

/// Ends a set-up step that each host has taken, on all with the same outcome: it throws `failure`,
/// or another rank's, or that ranks differ in `step`.
void conclude_across_hosts(GroupState& group, Duration timeout, std::string_view step,
                           const std::optional<Error>& failure);

}  // namespace symmem::detail
