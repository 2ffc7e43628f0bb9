#include "network/directory.hpp"

#include <algorithm>
#include <array>
#include <optional>
#include <thread>
#include <utility>

#include "bootstrap/deadline.hpp"
#include "bootstrap/meeting.hpp"
#include "network/polling.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"
#include "support/wire.hpp"

namespace symmem::detail {
namespace {

/// Not every store takes arbitrary bytes.
std::string to_letters(std::string_view bytes) {
  std::string text;
  for (const unsigned char byte : bytes) {
    text += {static_cast<char>('a' + byte / 16), static_cast<char>('a' + byte % 16)};
  }
  return text;
}

std::string from_letters(std::string_view text) {
  std::string bytes;
  for (std::size_t at = 0; at + 1 < text.size(); at += 2) {
    bytes += static_cast<char>((text[at] - 'a') * 16 + (text[at + 1] - 'a'));
  }
  return bytes;
}

Error silence_of(int rank, Duration timeout) {
  return {ErrorCode::timeout,
          concat(kJoinStep, ": rank ", rank, " did not answer within ", format_duration(timeout),
                 "; check that its host is up, and that it forms the same group"),
          rank};
}

std::string await_key(Store& store, const StoreJob& job, const std::string& key, int writer,
                      Duration timeout) {
  for (const Deadline deadline(timeout);; std::this_thread::sleep_for(kPollInterval)) {
    if (const std::optional<std::string> text = store.get(key)) return from_letters(*text);
    if (deadline.has_passed()) throw silence_of(writer, timeout);
    throw_if_interrupted();
    job.while_waiting();
  }
}

}  // namespace

// Rank 0 collects the records and publishes them, so that the store sees 3 W calls and not W * W.
Directory Directory::in_store(Store& store, const StoreJob& job, int rank, int size,
                              Duration timeout) {
  const auto gather = [=, &store, round = 0](const std::string& own) mutable {
    const std::string prefix = concat("symmem/", job.id, '/', round++, '/');
    std::vector<std::string> records{own};
    if (rank != 0) {
      store.set(concat(prefix, rank), to_letters(encode(own)));
      decode(await_key(store, job, concat(prefix, 0), 0, timeout), records);
      return records;
    }
    for (int peer = 1; peer < size; ++peer) {
      decode(await_key(store, job, concat(prefix, peer), peer, timeout), records.emplace_back());
    }
    store.set(concat(prefix, 0), to_letters(encode(records)));
    return records;
  };
  return {rank, size, gather, job.while_waiting};
}

Directory Directory::in_team(const std::shared_ptr<Team>& team, Duration timeout) {
  const auto gather = [team, timeout](const std::string& own) {
    std::vector<std::string> records;
    team->run_step(kJoinStep, {.timeout = timeout}, [&](Step& step) {
      for (const Message& message : step.gather({own})) records.push_back(message.bytes);
    });
    return records;
  };
  const auto check_ranks = [team] {
    for (int peer = 0; peer < team->size(); ++peer) {
      if (team->has_died(peer)) throw death_error(peer);
    }
  };
  return {team->rank(), team->size(), gather, check_ranks};
}

Directory Directory::by_transfers(Transferer transfer_all, int rank, int size) {
  return {rank, size, [=, transfer_all = std::move(transfer_all)](const std::string& own) {
            constexpr std::size_t kSlot = kRecordBytes + sizeof(std::uint64_t);
            std::string table(kSlot * size, '\0');
            auto* slots = reinterpret_cast<std::byte*>(table.data());
            encode(own).copy(&table[kSlot * rank], kSlot);
            const Direction inward = rank == 0 ? Direction::receive : Direction::send;
            const Direction outward = rank == 0 ? Direction::send : Direction::receive;
            std::vector<Transfer> to_first;
            std::vector<Transfer> from_first;
            for (int other = 1; other < size; ++other) {
              if (rank != 0 && rank != other) continue;
              const int peer = rank == 0 ? other : 0;
              to_first.push_back({inward, peer, slots + kSlot * other, kSlot});
              from_first.push_back({outward, peer, slots, table.size()});
            }
            transfer_all(to_first);
            transfer_all(from_first);
            std::vector<std::string> records(size);
            for (int peer = 0; peer < size; ++peer) {
              decode(std::string_view(table).substr(kSlot * peer, kSlot), records[peer]);
            }
            return records;
          }};
}

Directory Directory::on_engine(const std::shared_ptr<Engine>& engine, int size, int tag,
                               Duration timeout) {
  const auto transfer_all = [=](std::span<const Transfer> wanted) {
    if (wanted.empty()) return;
    // Through a copy, which the engine may keep. The sends all have one source.
    const bool sends = wanted.front().direction == Direction::send;
    const std::size_t bytes = wanted.front().bytes;
    const auto copy =
        std::make_shared<std::vector<std::byte>>(sends ? bytes : bytes * wanted.size());
    if (sends) std::copy_n(wanted.front().data, bytes, copy->data());
    std::vector<Transfer> transfers;
    for (const Transfer& transfer : wanted) {
      std::byte* data = copy->data() + (sends ? 0 : bytes * transfers.size());
      transfers.push_back({transfer.direction, transfer.peer, data, bytes, tag});
    }
    const std::unique_ptr<Batch> batch = engine->start(tag, transfers, copy);
    BatchState state;
    const bool has_ended = poll_until(timeout, [&] {
      state = batch->poll();
      return state.finished == transfers.size() || !state.failure.empty();
    });
    if (!has_ended) throw silence_of(transfers[state.finished].peer, timeout);
    if (!state.failure.empty()) {
      const int peer = transfers[state.finished].peer;
      throw Error(ErrorCode::peer_lost,
                  concat(kJoinStep, ": rank ", peer, " cannot be reached: ", state.failure), peer);
    }
    for (std::size_t index = 0; !sends && index < wanted.size(); ++index) {
      std::copy_n(transfers[index].data, bytes, wanted[index].data);
    }
  };
  return by_transfers(transfer_all, engine->traits.address, size);
}

void Directory::together(const std::function<void()>& action) const {
  std::string own;
  try {
    action();
  } catch (const Error& error) {
    own =
        encode(error.code(), error.rank(), std::string(error.what()).substr(0, kRecordBytes - 32));
  }
  const std::vector<std::string> outcomes = gather(own);
  for (int peer = 0; peer < size; ++peer) {
    if (outcomes[peer].empty()) continue;
    ErrorCode code{};
    int blamed = 0;
    std::string message;
    decode(outcomes[peer], code, blamed, message);
    throw Error(code, concat("on rank ", peer, ", ", message),
                blamed == Error::kNoRank ? peer : blamed);
  }
}

}  // namespace symmem::detail
