#include "bootstrap/store_meeting.hpp"

#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <iomanip>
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

struct Card {
  /// Empty for a rank that has not been heard from.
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

Card make_card(int size) {
  Card card{.nonce = random_id(), .size = size, .user = ::geteuid()};
  if (utsname system{}; ::uname(&system) == 0) card.host_name = system.nodename;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> card.boot_id;
  if (struct stat status{}; ::stat("/proc/thread-self/ns/net", &status) == 0) {
    card.network_namespace = status.st_ino;
  }
  return card;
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
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(roster); ++rank) {
    if (roster[rank].nonce.empty()) ranks.push_back(rank);
  }
  return ranks;
}

class StoreMeeting {
 public:
  StoreMeeting(Store& store, const Meeting& meeting)
      : store_(store),
        meeting_(meeting),
        deadline_(meeting.timeout),
        own_(make_card(meeting.size)) {}

  StoreJob lead() {
    std::optional<Deadline> farewell;
    while (true) {
      const bool is_late = deadline_.has_passed();
      notice_rival();
      const Cards roster = collect_roster();
      publish(roster);
      const std::vector<int> absent = absent_from(roster);
      if (const std::optional<Error> conflict = find_conflict(roster)) {
        // Only ranks on the roster believe it, so give the others a moment to get there.
        if (!farewell) farewell.emplace(kFlushTime);
        if (absent.empty() || is_late || farewell->has_passed()) throw Error(*conflict);
      }
      if (absent.empty()) return job_of(roster);
      if (is_late) throw absence_error(absent, meeting_.timeout);
      throw_if_interrupted();
      std::this_thread::sleep_for(kPollInterval);
    }
  }

  StoreJob follow() {
    while (true) {
      const bool is_late = deadline_.has_passed();
      const Cards roster = read(0);
      std::vector<int> absent{0};
      if (is_on(roster)) {
        if (const std::optional<Error> conflict = find_conflict(roster)) throw Error(*conflict);
        absent = absent_from(roster);
        if (absent.empty()) return job_of(roster);
      }
      if (is_late) throw absence_error(absent, meeting_.timeout);
      notice_rival();
      if (!roster.empty()) own_.echo = roster.front().nonce;
      publish({own_});
      throw_if_interrupted();
      std::this_thread::sleep_for(kPollInterval);
    }
  }

 private:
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
  const Meeting& meeting_;
  Deadline deadline_;
  Card own_;
  std::string published_;
};

}  // namespace

StoreJob agree_on_job(Store& store, const Meeting& meeting) {
  StoreMeeting attendee(store, meeting);
  return meeting.rank == 0 ? attendee.lead() : attendee.follow();
}

}  // namespace symmem::detail
