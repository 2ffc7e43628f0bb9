#include "network/directory.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "bootstrap/meeting.hpp"
#include "network/polling.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"
#include "support/wire.hpp"

namespace symmem::detail {
namespace {

/// Not every store takes arbitrary bytes, so each is two letters.
struct StoreBoard final : Board {
  void post(const std::string& key, const std::string& note, std::span<const int>) override {
    std::string text;
    for (const unsigned char byte : note) {
      text += {static_cast<char>('a' + byte / 16), static_cast<char>('a' + byte % 16)};
    }
    store->set("symmem/" + key, text);
  }
  std::optional<std::string> read(const std::string& key) override {
    const std::optional<std::string> text = store->get("symmem/" + key);
    if (!text) return std::nullopt;
    std::string note;
    for (std::size_t at = 0; at + 1 < text->size(); at += 2) {
      note += static_cast<char>(((*text)[at] - 'a') * 16 + ((*text)[at + 1] - 'a'));
    }
    return note;
  }

  std::shared_ptr<Store> store;
};

/// A file in memory that all ranks append to.
struct TeamBoard final : Board {
  void post(const std::string& key, const std::string& note, std::span<const int>) override {
    const std::string entry = encode(encode(key, note));
    if (::write(file->get(), entry.data(), entry.size()) < 0) fail_with_errno("write a note");
  }
  std::optional<std::string> read(const std::string& key) override {
    const std::scoped_lock lock(mutex);
    for (std::uint64_t bytes = 0; ::pread(file->get(), &bytes, 8, end) == 8;) {
      std::string entry(bytes, '\0');
      if (::pread(file->get(), entry.data(), bytes, end + 8) != std::ssize(entry)) break;
      end += 8 + std::ssize(entry);
      std::pair<std::string, std::string> next;
      decode(entry, next.first, next.second);
      notes[next.first] = next.second;
    }
    return notes.contains(key) ? std::optional(notes[key]) : std::nullopt;
  }
  [[nodiscard]] bool has_died(int rank) const override { return team->has_died(rank); }

  std::unique_ptr<Team> team;
  std::shared_ptr<const UniqueFd> file;
  std::mutex mutex;
  off_t end = 0;
  std::map<std::string, std::string> notes;
};

}  // namespace

std::shared_ptr<Board> Board::in_store(std::shared_ptr<Store> store) {
  auto board = std::make_shared<StoreBoard>();
  board->store = std::move(store);
  return board;
}

std::shared_ptr<Board> Board::in_team(std::unique_ptr<Team> team, Duration timeout) {
  auto board = std::make_shared<TeamBoard>();
  team->run_step(kJoinStep, {.timeout = timeout}, [&](Step& step) {
    UniqueFd own = UniqueFd::opened_by([] { return ::memfd_create("symmem", MFD_CLOEXEC); });
    if (!own || ::fcntl(own.get(), F_SETFL, O_APPEND) != 0) fail_with_errno("make a file of notes");
    board->file =
        step.gather({.descriptor = std::make_shared<UniqueFd>(std::move(own))}).front().descriptor;
  });
  board->team = std::move(team);
  return board;
}

// Rank 0 collects the records and publishes them, so that the board sees 3 W calls and not W * W.
Directory Directory::on_board(std::shared_ptr<Board> board, const std::string& name,
                              std::vector<int> members, int rank, Duration timeout,
                              std::function<void()> while_waiting) {
  const auto size = static_cast<int>(members.size());
  const auto gather = [=, board = std::move(board), members = std::move(members),
                       round = 0](const std::string& own) mutable {
    const auto key = [&, prefix = concat(name, '/', round++, '/')](int writer) {
      return concat(prefix, writer);
    };
    const auto await = [&](int writer) {
      std::optional<std::string> note;
      const auto rest = [&](std::uint64_t waited_ns) {
        if (while_waiting) while_waiting();
        std::this_thread::sleep_for(std::min<Duration>(Duration(waited_ns / 4), kPollInterval));
      };
      if (poll_until(
              timeout, [&] { return (note = board->read(key(writer))).has_value(); }, rest)) {
        return *note;
      }
      throw Error(ErrorCode::timeout,
                  concat("rank ", writer, " did not answer within ", format_duration(timeout),
                         "; check that its host is up, and that it forms the same group"),
                  writer);
    };
    std::vector<std::string> records{own};
    if (rank != 0) {
      board->post(key(rank), own, std::span(members).first(1));
      decode(await(0), records);
      return records;
    }
    for (int peer = 1; peer < size; ++peer) records.push_back(await(peer));
    board->post(key(0), encode(records), members);
    return records;
  };
  return {rank, size, timeout, gather, std::move(while_waiting)};
}

Directory Directory::by_transfers(Transferer transfer_all, int rank, int size, Duration timeout) {
  const auto gather = [=, transfer_all = std::move(transfer_all)](const std::string& own) {
    std::string table(kSlotBytes * size, '\0');
    auto* slots = reinterpret_cast<std::byte*>(table.data());
    encode(own).copy(&table[kSlotBytes * rank], kSlotBytes);
    const Direction inward = rank == 0 ? Direction::receive : Direction::send;
    const Direction outward = rank == 0 ? Direction::send : Direction::receive;
    std::vector<Transfer> to_first;
    std::vector<Transfer> from_first;
    for (int other = 1; other < size; ++other) {
      if (rank != 0 && rank != other) continue;
      const int peer = rank == 0 ? other : 0;
      to_first.push_back({inward, peer, slots + kSlotBytes * other, kSlotBytes});
      from_first.push_back({outward, peer, slots, table.size()});
    }
    transfer_all(table, std::move(to_first));
    transfer_all(table, std::move(from_first));
    std::vector<std::string> records(size);
    for (int peer = 0; peer < size; ++peer) {
      decode(std::string_view(table).substr(kSlotBytes * peer), records[peer]);
    }
    return records;
  };
  return {rank, size, timeout, gather};
}

void Directory::together(const std::function<void()>& action) const {
  std::string own;
  try {
    action();
  } catch (const Error& error) {
    own = encode_error({error.code(), concat("on rank ", rank, ", ", error.what()),
                        error.rank() == Error::kNoRank ? rank : error.rank()});
  }
  for (const std::string& outcome : gather(own)) {
    if (!outcome.empty()) throw decode_error(outcome);
  }
}

std::string encode_error(const Error& error) {
  return encode(error.code(), error.rank(),
                std::string(error.what()).substr(0, Directory::kRecordBytes - 256));
}

Error decode_error(std::string_view record) {
  ErrorCode code{};
  int blamed = 0;
  std::string message;
  decode(record, code, blamed, message);
  return {code, message, blamed};
}

}  // namespace symmem::detail
