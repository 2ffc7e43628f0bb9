#include "bootstrap/store_meeting.hpp"

#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <fstream>
#include <iomanip>
#include <memory>
#include <optional>
#include <sstream>
#include <thread>
#include <utility>
#include <vector>

#include <symmem/device/config.hpp>

#include "bootstrap/deadline.hpp"
#include "bootstrap/interruption.hpp"
#include "support/errors.hpp"
#include "support/system.hpp"

// Each rank writes one key. Nothing in a store shows a value's age, so a value counts only once it
// repeats a random number that its reader has just drawn: every other rank echoes rank 0's number
// on its card, and rank 0 publishes the roster of such cards, in which each finds its own number.
namespace symmem::detail {
namespace {

constexpr std::chrono::milliseconds kLookForLossesEvery{50};

struct Card {
  /// Empty for a rank that has not been heard from. After its random part comes the rank's
  /// process: a card's layout is fixed, so that ranks of different versions meet and report that.
  std::string nonce = {};
  /// Rank 0's nonce, as this rank last saw it.
  std::string echo = {};
  int size = 0;
  /// Someone else writes this rank's key too.
  bool is_contested = false;
  std::string host_name = {};
  /// Tells hosts apart better than their names, which differ among containers. Empty if unknown.
  std::string boot_id = {};
  /// 0 if unknown.
  std::uint64_t network_namespace = 0;
  std::uint64_t user = 0;
};

/// A key's value: the roster under rank 0, one card under the others.
using Cards = std::vector<Card>;

/// 0 if unknown.
std::uint64_t own_namespace(const char* kind) {
  struct stat status {};
  return ::stat(concat("/proc/thread-self/ns/", kind).c_str(), &status) == 0 ? status.st_ino : 0;
}

Card make_card(int size) {
  Card card{.nonce = concat(random_id(), '/', own_namespace("pid"), '/', ::getpid()),
            .size = size,
            .network_namespace = own_namespace("net"),
            .user = ::geteuid()};
  if (utsname system{}; ::uname(&system) == 0) card.host_name = system.nodename;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> card.boot_id;
  return card;
}

/// The id of the card's process, if that means the same to this one.
std::optional<pid_t> process_of(const Card& card, const Card& own) {
  const auto parse = [](std::string nonce) {
    std::ranges::replace(nonce, '/', ' ');
    std::pair<std::uint64_t, pid_t> process;
    std::istringstream(nonce) >> nonce >> process.first >> process.second;
    return process;
  };
  if (own.boot_id.empty() || card.boot_id != own.boot_id) return std::nullopt;
  const auto [space, id] = parse(card.nonce);
  return space != 0 && space == parse(own.nonce).first && id > 0 ? std::optional(id) : std::nullopt;
}

/// As text, since not every store takes arbitrary bytes.
std::string format_cards(const Cards& cards) {
  std::string text;
  for (const Card& card : cards) {
    text += concat(std::quoted(card.nonce), ' ', std::quoted(card.echo), ' ', card.size, ' ',
                   card.is_contested, ' ', std::quoted(card.host_name), ' ',
                   std::quoted(card.boot_id), ' ', card.network_namespace, ' ', card.user, '\n');
  }
  return text;
}

Cards parse_cards(const std::string& text) {
  std::istringstream stream(text);
  Cards cards;
  for (Card card; stream >> std::quoted(card.nonce) >> std::quoted(card.echo) >> card.size >>
                  card.is_contested >> std::quoted(card.host_name) >> std::quoted(card.boot_id) >>
                  card.network_namespace >> card.user;) {
    cards.push_back(card);
  }
  return cards;
}

std::optional<std::string> why_unreachable(const Card& card, const Card& first) {
  const bool boots_are_known = !card.boot_id.empty() && !first.boot_id.empty();
  if (boots_are_known ? card.boot_id != first.boot_id : card.host_name != first.host_name) {
    return concat("is on another host (", card.host_name, ", not ", first.host_name,
                  "); form one group for each host");
  }
  if (card.network_namespace != 0 && first.network_namespace != 0 &&
      card.network_namespace != first.network_namespace) {
    return "is in another network namespace; have the ranks' containers share one";
  }
  if (card.user != first.user) {
    return concat("runs as another user (", card.user, ", not ", first.user,
                  "); run all ranks as one user");
  }
  return std::nullopt;
}

std::optional<Error> find_conflict(const Cards& roster) {
  const Card& first = roster.front();
  for (int rank = 0; rank < std::ssize(roster); ++rank) {
    const Card& card = roster[rank];
    if (card.nonce.empty()) continue;
    if (card.is_contested) return duplicate_error(rank);
    if (card.size != first.size) {
      return disagreement_error(0, world_size_terms(first.size), rank, world_size_terms(card.size));
    }
  }
  return std::nullopt;
}

StoreJob job_of(const Cards& roster) {
  for (int rank = 0; rank < std::ssize(roster); ++rank) {
    if (const std::optional<std::string> why = why_unreachable(roster[rank], roster.front())) {
      return {
          roster.front().nonce,
          Error(ErrorCode::unavailable,
                concat(kJoinStep, ": rank 0 cannot reach rank ", rank, ", which ", *why), rank)};
    }
  }
  return {roster.front().nonce, std::nullopt};
}

std::vector<int> absent_from(const Cards& roster) {
  return ranks_where(std::ssize(roster), [&](int rank) { return roster[rank].nonce.empty(); });
}

class StoreMeeting {
 public:
  StoreMeeting(Store& store, Meeting meeting)
      : store_(store),
        meeting_(std::move(meeting)),
        deadline_(meeting_.timeout),
        own_(make_card(meeting_.size)) {}

  StoreJob lead() {
    std::optional<Deadline> farewell;
    while (true) {
      const bool is_late = deadline_.has_passed();
      notice_rival();
      roster_ = collect_roster();
      publish(roster_);
      const std::vector<int> absent = absent_from(roster_);
      if (const std::optional<Error> conflict = find_conflict(roster_)) {
        // Only ranks on the roster believe it, so give the others a moment to get there.
        if (!farewell) farewell.emplace(kFlushTime);
        if (absent.empty() || is_late || farewell->has_passed()) throw Error(*conflict);
      }
      if (absent.empty()) return job_of(roster_);
      if (is_late) give_up(absence_error(absent, meeting_.timeout));
      if (!farewell) check_for_losses();
      throw_if_interrupted();
      std::this_thread::sleep_for(kPollInterval);
    }
  }

  StoreJob follow() {
    while (true) {
      const bool is_late = deadline_.has_passed();
      const Cards roster = read(0);
      std::vector<int> absent{0};
      roster_ = is_on(roster) ? roster : Cards();
      if (!roster_.empty()) {
        if (const std::optional<Error> conflict = find_conflict(roster)) throw Error(*conflict);
        absent = absent_from(roster);
        if (absent.empty()) return job_of(roster);
      }
      if (is_late) give_up(absence_error(absent, meeting_.timeout));
      check_for_losses();
      notice_rival();
      if (!roster.empty()) own_.echo = roster.front().nonce;
      publish({own_});
      throw_if_interrupted();
      std::this_thread::sleep_for(kPollInterval);
    }
  }

  /// A loss counts one look later, by when whatever the rank did before its end has been seen.
  void check_for_losses() {
    if (!next_look_.has_passed()) return;
    next_look_ = Deadline(kLookForLossesEvery);
    if (loss_) give_up(*loss_);
    try {
      if (meeting_.while_waiting) meeting_.while_waiting();
    } catch (const Error& error) {
      loss_ = error;
    }
    for (int rank = 0; !loss_ && rank < std::ssize(roster_); ++rank) {
      const std::optional<pid_t> process = process_of(roster_[rank], own_);
      if (process && has_process_ended(*process)) loss_ = why_ended(rank);
    }
  }

 private:
  /// Leaves the reason, so that those who find this process gone do not take it for the cause.
  [[noreturn]] void give_up(const Error& error) {
    store_.set("symmem/" + own_.nonce, concat(static_cast<int>(error.code()), ' ', error.rank(),
                                              ' ', std::quoted(error.what())));
    throw error;
  }

  Error why_ended(int rank) {
    int code = 0;
    int blamed = 0;
    std::string message;
    std::istringstream reason(store_.get("symmem/" + roster_[rank].nonce).value_or(""));
    if (!(reason >> code >> blamed >> std::quoted(message))) return death_error(rank);
    return {static_cast<ErrorCode>(code), message, blamed};
  }

  [[nodiscard]] std::string key_of(int rank) const {
    return concat("symmem/", meeting_.key, '/', rank);
  }

  Cards read(int rank) { return parse_cards(store_.get(key_of(rank)).value_or("")); }

  void publish(const Cards& cards) {
    std::string text = format_cards(cards);
    if (text == published_) return;
    store_.set(key_of(meeting_.rank), text);
    published_ = std::move(text);
  }

  void notice_rival() {
    if (published_.empty()) return;
    const Cards stored = read(meeting_.rank);
    if (stored.empty() || stored.front().nonce == own_.nonce) return;
    own_.is_contested = true;
    published_.clear();
  }

  Cards collect_roster() {
    Cards roster{own_};
    // Up to the largest size that anyone claims: ranks beyond this one's must hear of the conflict.
    for (int rank = 1, size = own_.size; rank < size; ++rank) {
      const Cards cards = read(rank);
      const bool is_fresh = !cards.empty() && cards.front().echo == own_.nonce;
      roster.push_back(is_fresh ? cards.front() : Card{});
      size = std::clamp(roster.back().size, size, std::max(kMaxRanks, own_.size));
    }
    return roster;
  }

  /// Of two ranks with one number, the roster can list only one; it then speaks for both.
  [[nodiscard]] bool is_on(const Cards& roster) const {
    if (meeting_.rank >= std::ssize(roster)) return false;
    const Card& listed = roster[meeting_.rank];
    return listed.nonce == own_.nonce || (listed.is_contested && own_.is_contested);
  }

  Store& store_;
  Meeting meeting_;
  Deadline deadline_;
  Card own_;
  std::string published_;
  /// The latest that is known to be of this meeting.
  Cards roster_;
  Deadline next_look_{kLookForLossesEvery};
  std::optional<Error> loss_;
};

}  // namespace

StoreJob agree_on_job(Store& store, const Meeting& meeting) {
  const auto attendee = std::make_shared<StoreMeeting>(store, meeting);
  StoreJob job = meeting.rank == 0 ? attendee->lead() : attendee->follow();
  job.while_waiting = [attendee] { attendee->check_for_losses(); };
  return job;
}

}  // namespace symmem::detail
