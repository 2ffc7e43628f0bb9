#include "bootstrap/fabric/far_ranks.hpp"

#include <algorithm>
#include <optional>
#include <utility>

#include "bootstrap/agreement.hpp"
#include "bootstrap/store_meeting.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"

namespace symmem::detail {
namespace {

/// Spares a vote the wait for pulses that are known to have stopped.
struct InformedBoard final : Board {
  InformedBoard(std::shared_ptr<Board> inner, std::vector<int> members, ControlPage page)
      : board(std::move(inner)), global_ranks(std::move(members)), control(std::move(page)) {
    outlives_ranks = board->outlives_ranks;
    await = board->await;
  }
  void post(const std::string& key, const std::string& note, std::span<const int> to) override {
    board->post(key, note, to);
  }
  std::optional<std::string> read(const std::string& key) override { return board->read(key); }
  [[nodiscard]] bool has_died(int global) const override {
    const auto rank =
        static_cast<int>(std::ranges::find(global_ranks, global) - global_ranks.begin());
    return control.has_died(rank) || control.has_left(rank);
  }

  std::shared_ptr<Board> board;
  std::vector<int> global_ranks;
  ControlPage control;
};

struct BoardStore final : Store {
  BoardStore(Board& inner, std::span<const int> members) : board(inner), readers(members) {}
  void set(const std::string& key, const std::string& value) override {
    board.post(key, value, readers);
  }
  std::optional<std::string> get(const std::string& key) override { return board.read(key); }

  Board& board;
  std::span<const int> readers;
};

}  // namespace

FarRanks::FarRanks(Fabric fabric, const Meeting& meeting, const std::vector<int>& global_ranks,
                   const ControlPage& control)
    : fabric_(std::move(fabric)),
      rank_(meeting.rank),
      global_ranks_(global_ranks),
      control_(control),
      near_(
          ranks_where(meeting.size,
                      [&](int rank) { return fabric_.machines[rank] == fabric_.machines[rank_]; })),
      relay_(fabric_, meeting.key, global_ranks, rank_, control),
      bulletin_(std::make_shared<InformedBoard>(fabric_.board, global_ranks, control), meeting.key,
                global_ranks, rank_, meeting.timeout) {}

void FarRanks::meet(Step& step, const Meeting& meeting) {
  require_agreement(step, "their list of members", meeting.terms, "all ranks must have the same");
  const auto place = static_cast<int>(std::ranges::find(near_, rank_) - near_.begin());
  // It speaks of the whole team's ranks, and the neighbours' errors of their places.
  std::optional<Error> loss;
  const auto look_for_losses = [&] {
    try {
      if (meeting.while_waiting) meeting.while_waiting();
    } catch (const Error& error) {
      throw Error(loss.emplace(error).code(), error.what());
    }
  };
  try {
    neighbours_ = Team::from_job(concat(meeting.key, '/', near_.front()), place, near_,
                                 meeting.timeout, look_for_losses);
  } catch (const Error& error) {
    if (loss || error.rank() == Error::kNoRank) throw loss.value_or(error);
    throw Error(error.code(),
                concat(error.what(), ". This counts ranks from 0 among ", format_ranks(near_)),
                near_.at(error.rank()));
  }
  neighbours_->watch([this] { copy_fates(); });
}

std::unique_ptr<Team> FarRanks::subteam(std::span<const int> ranks, Meeting meeting) const {
  Fabric part{fabric_.board, {}, fabric_.is_gone};
  std::vector<int> members;
  for (const int rank : ranks) {
    part.machines.push_back(fabric_.machines[rank]);
    members.push_back(global_ranks_[rank]);
  }
  BoardStore store(*fabric_.board, members);
  const StoreJob job = agree_on_job(store, meeting);
  meeting.key = job.id;
  meeting.while_waiting = job.while_waiting;
  return Team::on_fabric(std::move(part), meeting, members);
}

void FarRanks::spread_failure() const {
  const std::optional<Error> failure = control_.failure_of(rank_);
  if (!failure) return;
  if (neighbours_) neighbours_->announce_failure(*failure);
  bulletin_.announce(*failure, global_ranks_);
}

void FarRanks::copy_fates() const {
  bool is_first = true;
  for (int place = 0; place < std::ssize(near_); ++place) {
    const int peer = near_[place];
    if (peer == rank_) continue;
    // In this order, a failure from before its end is seen.
    const bool has_died = neighbours_->has_died(place);
    const bool has_ended = has_died || neighbours_->has_left(place);
    const std::optional<Error> failure = neighbours_->failure_of(place);
    if (failure) control_.mark_failed(peer, *failure);
    // One that has left counts as gone only once its last frames have come.
    if (has_died) control_.mark_ended(peer, -1);
    if (has_ended) relay_.report_end(peer, has_died, failure);
    is_first = is_first && (peer > rank_ || has_ended);
  }
  bulletin_.listen(is_first);
  if (const std::optional<Error> news = bulletin_.news()) control_.mark_failed(rank_, *news);
  spread_failure();
}

void FarRanks::leave() noexcept {
  spread_failure();
  relay_.leave();
  bulletin_.stop();
  // Last: the neighbours take this to mean that the rank posts nothing more.
  if (neighbours_) neighbours_->leave();
}

}  // namespace symmem::detail
