#pragma once

#include <array>
#include <atomic>
#include <bitset>
#include <cstdint>
#include <optional>
#include <vector>

#include <symmem/device/config.hpp>
#include <symmem/types.hpp>

namespace symmem::detail {

class ControlPage;

/// How the ranks of a team agree on who is left, whichever of them die or stall meanwhile.
///
/// In each round every member answers on the control page. Any member that sees all answers, or
/// runs out of time, proposes an outcome, and one compare-and-swap picks the proposal that holds
/// for all. There is no leader whose death would matter.
class Membership {
 public:
  /// A rank's part of the control page. Every access is sequentially consistent.
  struct Page {
    /// Twice the round, plus one for a yes.
    std::atomic<std::uint64_t> answer;
    /// By the round's parity: a bit for each rank that is present, then one for "all said yes".
    std::array<std::array<std::atomic<std::uint64_t>, kMaxRanks / 64 + 1>, 2> proposals;
    /// Only rank 0's is used: the latest round that is decided, and whose proposal won.
    std::atomic<std::uint64_t> decision;
  };

  struct Outcome {
    /// In rank order. They alone are members from now on.
    std::vector<int> present;
    /// Whether every member was present and said yes.
    bool is_unanimous;
  };

  /// The control page must outlive this.
  Membership(const ControlPage& control, int rank);

  /// Takes the next round. Throws if the others have gone on without this rank.
  Outcome take(bool says_yes, Duration timeout);

 private:
  using Proposal = std::bitset<kMaxRanks + 1>;
  static constexpr int kUnanimous = kMaxRanks;

  /// Nothing while a member may yet answer.
  [[nodiscard]] std::optional<Proposal> count_answers(bool is_late) const;
  void propose(const Proposal& proposal) const;
  [[nodiscard]] std::optional<Proposal> read_decision() const;

  const ControlPage& control_;
  int rank_;
  std::uint64_t round_ = 0;
  Proposal members_;
};

}  // namespace symmem::detail
