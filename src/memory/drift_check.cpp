#include "memory/drift_check.hpp"

#include <algorithm>
#include <array>
#include <string>

#include "support/digest.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"

namespace symmem::detail {
namespace {

constexpr std::uint64_t kRing = 128;
constexpr const char* kRemedy =
    "; the ranks' pools have drifted apart: allocate, free and trim alike on every rank";

struct Entry {
  /// Of this entry and all before it, so that a difference shows however long ago it arose.
  std::uint64_t digest = 0;
  Location block = 0;
  std::uint64_t bytes = 0;
};

/// Every access is sequentially consistent: a rank writes its own page and then reads its peers',
/// and of two that do so at once, one must see the other.
struct Page {
  std::atomic<std::uint64_t> count;
  std::array<std::array<std::atomic<std::uint64_t>, 3>, kRing> ring;
  /// The count at the rank's latest expiry.
  alignas(64) std::atomic<std::uint64_t> expired_at;

  /// The entry with that number, from 1; nothing if it has been overwritten.
  [[nodiscard]] std::optional<Entry> read(std::uint64_t number) const {
    if (number == 0) return Entry{};
    const auto& words = ring[number % kRing];
    const Entry entry{words[0], words[1], words[2]};
    if (count + 1 >= number + kRing) return std::nullopt;
    return entry;
  }
};
static_assert(sizeof(Page) <= DriftCheck::kNoteBytes);

Page& page_of(const Team& team, int rank) {
  return *reinterpret_cast<Page*>(team.notes(rank));
}

std::string describe(const Entry& entry) {
  return concat("the block at ", entry.block, " (", format_size(entry.bytes), ")");
}

Error describe_drift(const Team& team, int peer, std::uint64_t last) {
  std::string difference = concat("ranks ", team.rank(), " and ", peer, " got different blocks");
  for (std::uint64_t number = last; number > 0; --number) {
    const std::optional<Entry> mine = page_of(team, team.rank()).read(number);
    const std::optional<Entry> theirs = page_of(team, peer).read(number);
    if (!mine || !theirs) break;
    if (mine->block == theirs->block) continue;
    difference = concat("rendezvous number ", number, " gave rank ", team.rank(), " ",
                        describe(*mine), ", but rank ", peer, " ", describe(*theirs));
  }
  return {ErrorCode::mismatch, difference + kRemedy, peer};
}

}  // namespace

void DriftCheck::record(Location block, std::size_t bytes) noexcept {
  Page& own = page_of(team_, team_.rank());
  const std::uint64_t last = own.count;
  auto& words = own.ring[(last + 1) % kRing];
  words[0] = digest_of(own.read(last).value_or(Entry{}).digest, block);
  words[1] = block;
  words[2] = bytes;
  own.count = last + 1;
  needs_audit_ = true;
}

std::uint64_t DriftCheck::count() const noexcept {
  return page_of(team_, team_.rank()).count;
}

void DriftCheck::note_expiry() noexcept {
  page_of(team_, team_.rank()).expired_at = count();
}

bool DriftCheck::has_expiry_since(std::uint64_t number) const noexcept {
  for (int rank = 0; rank < team_.size(); ++rank) {
    const std::uint64_t at = page_of(team_, rank).expired_at;
    if (at >= number && at <= count()) return true;
  }
  return false;
}

std::optional<Error> DriftCheck::audit() const {
  needs_audit_ = false;
  const Page& own = page_of(team_, team_.rank());
  for (int peer = 0; peer < team_.size(); ++peer) {
    if (peer == team_.rank()) continue;
    const Page& page = page_of(team_, peer);
    const std::uint64_t shared = std::min<std::uint64_t>(own.count, page.count);
    const std::optional<Entry> mine = own.read(shared);
    const std::optional<Entry> theirs = page.read(shared);
    if (!mine || !theirs) {
      needs_audit_ = true;  // Too far apart to compare; the digests will still tell later.
    } else if (mine->digest != theirs->digest) {
      return describe_drift(team_, peer, shared);
    }
  }
  return std::nullopt;
}

std::optional<Error> DriftCheck::find_peer_ahead() const {
  const std::uint64_t number = count() + 1;
  for (int peer = 0; peer < team_.size(); ++peer) {
    const Page& page = page_of(team_, peer);
    if (page.count < number) continue;
    const std::optional<Entry> theirs = page.read(number);
    return Error(
        ErrorCode::mismatch,
        concat("rendezvous number ", number, " gave rank ", team_.rank(), " a new block, but rank ",
               peer, " ", theirs ? describe(*theirs) : "a block", " from its cache", kRemedy),
        peer);
  }
  return std::nullopt;
}

}  // namespace symmem::detail
