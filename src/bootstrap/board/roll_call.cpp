#include "bootstrap/board/roll_call.hpp"

#include <chrono>
#include <cstddef>
#include <thread>

#include "bootstrap/board/board.hpp"
#include "bootstrap/deadline.hpp"
#include "bootstrap/interruption.hpp"
#include "support/errors.hpp"

namespace symmem::detail {

RollCall::RollCall(const Board& board, int rank) : board_(board), rank_(rank) {
  for (int member = 0; member < board.size(); ++member) members_.set(member);
}

RollCall::Outcome RollCall::take(bool says_yes, Duration timeout) {
  if (members_[rank_]) {
    board_.roll_call(rank_).answer = 2 * ++round_ + (says_yes ? 1 : 0);
    const Deadline deadline(timeout);
    std::optional<Ballot> decided;
    while (!(decided = read_decision())) {
      if (board_.has_left(rank_)) reject("the group is closed; shrink it before closing it");
      if (const std::optional<Ballot> ballot = count_answers(deadline.has_passed())) {
        propose(*ballot);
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
  Outcome outcome{{}, members_[kUnanimous]};
  for (int member = 0; member < board_.size(); ++member) {
    if (members_[member]) outcome.present.push_back(member);
  }
  return outcome;
}

std::optional<RollCall::Ballot> RollCall::count_answers(bool is_late) const {
  Ballot ballot;
  ballot.set(kUnanimous);
  for (int member = 0; member < board_.size(); ++member) {
    if (!members_[member]) continue;
    const std::uint64_t answer = board_.roll_call(member).answer;
    const bool has_answered = answer / 2 >= round_;
    const bool is_lost = board_.has_died(member) || board_.has_left(member);
    if (!has_answered && !is_lost && !is_late) return std::nullopt;
    ballot[member] = has_answered && !is_lost;
    if (!ballot[member] || answer % 2 == 0) ballot.reset(kUnanimous);
  }
  return ballot;
}

void RollCall::propose(const Ballot& ballot) const {
  auto& words = board_.roll_call(rank_).proposals[round_ % 2];
  for (std::size_t word = 0; word < words.size(); ++word) {
    words[word] = (ballot >> 64 * word & Ballot(~0ULL)).to_ullong();
  }
  std::atomic<std::uint64_t>& decision = board_.roll_call(0).decision;
  std::uint64_t seen = decision;
  if (seen / kMaxRanks < round_) decision.compare_exchange_strong(seen, round_ * kMaxRanks + rank_);
}

std::optional<RollCall::Ballot> RollCall::read_decision() const {
  const std::atomic<std::uint64_t>& decision = board_.roll_call(0).decision;
  const std::uint64_t seen = decision;
  if (seen / kMaxRanks < round_) return std::nullopt;
  const auto& words = board_.roll_call(static_cast<int>(seen % kMaxRanks)).proposals[round_ % 2];
  Ballot ballot;
  for (std::size_t word = 0; word < words.size(); ++word) {
    ballot |= Ballot(words[word]) << 64 * word;
  }
  // The winner reuses these words only once a later round is decided. This rank has not answered
  // in that one, so it is out.
  return decision / kMaxRanks == round_ ? ballot : Ballot();
}

}  // namespace symmem::detail
