#include "bootstrap/shm/membership.hpp"

#include <chrono>
#include <cstddef>
#include <thread>

#include "bootstrap/deadline.hpp"
#include "bootstrap/interruption.hpp"
#include "bootstrap/meeting.hpp"
#include "bootstrap/shm/control_page.hpp"
#include "support/errors.hpp"

namespace symmem::detail {

Membership::Membership(const ControlPage& control, int rank) : control_(control), rank_(rank) {
  for (int member = 0; member < control.size(); ++member) members_.set(member);
}

Membership::Outcome Membership::take(bool says_yes, Duration timeout) {
  if (members_[rank_]) {
    control_.membership(rank_).answer = 2 * ++round_ + (says_yes ? 1 : 0);
    const Deadline deadline(timeout);
    std::optional<Proposal> decided;
    while (!(decided = read_decision())) {
      if (control_.has_left(rank_)) reject("the group is closed; shrink it before closing it");
      if (const std::optional<Proposal> proposal = count_answers(deadline.has_passed())) {
        propose(*proposal);
      } else {
        throw_if_interrupted();
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
    }
    members_ = *decided;
  }
  if (!members_[rank_]) {
    throw Error(ErrorCode::timeout,
                concat("rank ", rank_, " came too late, and the others have gone on without it"),
                rank_);
  }
  return {ranks_where(control_.size(), [&](int rank) { return members_.test(rank); }),
          members_[kUnanimous]};
}

std::optional<Membership::Proposal> Membership::count_answers(bool is_late) const {
  Proposal proposal;
  proposal.set(kUnanimous);
  for (int member = 0; member < control_.size(); ++member) {
    if (!members_[member]) continue;
    const std::uint64_t answer = control_.membership(member).answer;
    const bool has_answered = answer / 2 >= round_;
    const bool is_lost = control_.has_died(member) || control_.has_left(member);
    if (!has_answered && !is_lost && !is_late) return std::nullopt;
    proposal[member] = has_answered && !is_lost;
    if (!proposal[member] || answer % 2 == 0) proposal.reset(kUnanimous);
  }
  return proposal;
}

void Membership::propose(const Proposal& proposal) const {
  auto& words = control_.membership(rank_).proposals[round_ % 2];
  for (std::size_t word = 0; word < words.size(); ++word) {
    words[word] = (proposal >> 64 * word & Proposal(~0ULL)).to_ullong();
  }
  std::atomic<std::uint64_t>& decision = control_.membership(0).decision;
  std::uint64_t seen = decision;
  if (seen / kMaxRanks < round_) decision.compare_exchange_strong(seen, round_ * kMaxRanks + rank_);
}

std::optional<Membership::Proposal> Membership::read_decision() const {
  const std::atomic<std::uint64_t>& decision = control_.membership(0).decision;
  const std::uint64_t seen = decision;
  if (seen / kMaxRanks < round_) return std::nullopt;
  const auto& words = control_.membership(static_cast<int>(seen % kMaxRanks)).proposals[round_ % 2];
  Proposal proposal;
  for (std::size_t word = 0; word < words.size(); ++word) {
    proposal |= Proposal(words[word]) << 64 * word;
  }
  // The winner reuses these words only once a later round is decided. This rank has not answered
  // in that one, so it is out.
  return decision / kMaxRanks == round_ ? proposal : Proposal();
}

}  // namespace symmem::detail
