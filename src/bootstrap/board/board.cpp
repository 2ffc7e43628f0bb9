#include "bootstrap/board/board.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <mutex>
#include <utility>

#include "bootstrap/meeting.hpp"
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

std::string encode_error(const Error& error) {
  return encode(error.code(), error.rank(), std::string(error.what()).substr(0, 768));
}

Error decode_error(std::string_view record) {
  ErrorCode code{};
  int blamed = 0;
  std::string message;
  decode(record, code, blamed, message);
  return {code, message, blamed};
}

}  // namespace symmem::detail
