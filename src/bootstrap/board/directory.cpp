#include "bootstrap/board/directory.hpp"

#include "bootstrap/polling.hpp"
#include "support/text.hpp"
#include "support/wire.hpp"

namespace symmem::detail {

// Rank 0 collects the records and publishes them, so that the board sees 3 W calls and not W * W.
Directory Directory::on_board(const std::shared_ptr<Board>& board, const std::string& name,
                              const std::vector<int>& members, int rank, Duration timeout,
                              const std::function<void()>& while_waiting) {
  const auto size = static_cast<int>(members.size());
  const auto gather = [=, round = 0](const std::string& own) mutable {
    const std::string prefix = concat(name, '/', round++, '/');
    const auto await = [&](int writer) {
      std::optional<std::string> note;
      const auto has_come = [&] {
        note = board->read(concat(prefix, writer));
        if (!note && while_waiting) while_waiting();
        return note.has_value();
      };
      if (poll_until(timeout, has_come, sleep_between_polls)) return *note;
      throw Error(ErrorCode::timeout,
                  concat("rank ", writer, " did not answer within ", format_duration(timeout),
                         "; check that its host is up, and that it forms the same group"),
                  writer);
    };
    std::vector<std::string> records{own};
    for (int peer = 1; rank == 0 && peer < size; ++peer) records.push_back(await(peer));
    board->post(concat(prefix, rank), rank == 0 ? encode(records) : own,
                std::span(members).first(rank == 0 ? size : 1));
    if (rank != 0) decode(await(0), records);
    return records;
  };
  return {rank, size, timeout, gather, while_waiting};
}

std::vector<std::string> Directory::together(const std::function<std::string()>& action) const {
  std::string own;
  try {
    own = action() + '+';
  } catch (const Error& error) {
    own = encode_error({error.code(), concat("on rank ", rank, ", ", error.what()),
                        error.rank() == Error::kNoRank ? rank : error.rank()}) +
          '!';
  }
  std::vector<std::string> outcomes = gather(own);
  for (std::string& outcome : outcomes) {
    if (outcome.back() == '!') throw decode_error(outcome);
    outcome.pop_back();
  }
  return outcomes;
}

}  // namespace symmem::detail
