#include <array>
#include <cstdint>
#include <vector>

#include "simulator/writer.hpp"

namespace symmem::sim {
namespace {

using detail::MessageWork;
using detail::Posting;

MessageWork waiting_for(std::uint64_t request) {
  return {request, {}, 0, true};
}

}  // namespace

/// Its memory is symmetric or ordinary.
Posting Writer::posting(bool is_send, std::byte* data, std::size_t count, int peer, int tag) {
  const detail::Location place = random_.one_in(3)
                                     ? detail::kOrdinaryMemory
                                     : location(owner_of(data), position_of(data) % kRankBytes);
  return {data, {count * sizeof(float), tag, 0, DataType::float32}, peer, is_send, false, place};
}

/// A ring, or one message between two ranks while the others run ahead.
Step Writer::messages() {
  if (shape_.on_gpu && !random_.one_in(4)) {
    return (this->*random_.pick({&Writer::burst, &Writer::overtaking, &Writer::requests,
                                 &Writer::requests}))();
  }
  Step step{"messages"};
  const int fifos = static_cast<int>(geometry_.layout.fifo_count);
  const std::size_t count = random_.below(random_.pick({9 * fifos, 140 * fifos}));
  const bool is_ring = random_.one_in(2);
  const int distance = random_.between(is_ring ? 0 : 1, ranks_ - 1);
  const int sender = random_.below(ranks_);
  // A ring of frames knows nothing of receives in place.
  const std::size_t output = buffer(shape_.on_gpu ? random_.below(2) : 1);
  const std::vector<Values> inputs = values_by_rank(count);
  for (int rank = 0; rank < ranks_; ++rank) {
    const int from = (rank + ranks_ - distance) % ranks_;
    MessageWork work{0, {}, 0, true};
    if (is_ring || rank == sender) {
      std::byte* data = address(rank, buffer(0));
      work.postings[work.count++] = posting(true, data, count, (rank + distance) % ranks_, 0);
      step.turns[rank].operands = {contents(data, inputs[rank])};
    }
    if (is_ring || from == sender) {
      work.postings[work.count++] = posting(false, address(rank, output), count, from, 0);
      step.turns[rank].results = {contents(address(rank, output), inputs[from])};
    }
    if (work.count == 0) continue;
    work.postings[1].is_in_place = output == buffer(0);
    // The two ends need not have the same grid.
    Launch& added = launch(
        step, rank, {Algorithm::staged, &protocols::move_messages, random_.between(1, fifos)});
    work.put_into(added.call);
    if (shape_.on_gpu) continue;
    added.kernel = Kernel::frames;
    added.call.piece_bytes = random_.pick({detail::Frame::kInlineBytes, kLinePair});
  }
  return step;
}

/// Several messages between two ranks, which meet what those before have left in the slots. The
/// second may have another tag, and then starts while the first waits.
Step Writer::burst() {
  constexpr int kMessages = 3;
  Step step{"burst"};
  const int fifos = static_cast<int>(geometry_.layout.fifo_count);
  const auto run = [&](int rank, const MessageWork& work) {
    work.put_into(launch(step, rank,
                         {Algorithm::staged, &protocols::move_messages, random_.between(1, fifos)})
                      .call);
  };
  const bool has_tags = random_.one_in(2);
  // Packets, a few pieces, or more than go straight to their place at once.
  const int most = has_tags ? 140 : random_.pick({9, 140});
  std::array<Posting, kMessages> receives{};
  for (int index = 0; index < kMessages; ++index) {
    const Values input = values(has_tags && index == 0 ? 600 * fifos : random_.below(most * fifos));
    const int tag = has_tags ? index % 2 : 0;
    const Posting send = posting(true, address(0, buffer(index)), input.size(), 1, tag);
    receives[index] = posting(false, address(1, buffer(index)), input.size(), 0, tag);
    step.turns[0].operands.push_back(contents(send.data, input));
    step.turns[1].results.push_back(contents(receives[index].data, input));
    run(0, {has_tags ? index + 1U : 0U, {send}, 1, !has_tags});
  }
  if (has_tags) std::swap(receives[0], receives[1]);
  for (int index = 0; index < kMessages; ++index) {
    run(1, {has_tags ? index + 1U : 0U, {receives[index]}, 1, !has_tags});
  }
  for (int request = 1; has_tags && request <= kMessages; ++request) {
    for (const int rank : {0, 1}) run(rank, waiting_for(request));
  }
  return step;
}

/// A receive, blocking or not, takes a message from behind two with other tags.
Step Writer::overtaking() {
  Step step{"overtaking"};
  const int fifos = static_cast<int>(geometry_.layout.fifo_count);
  const auto run = [&](int rank, const MessageWork& work) {
    work.put_into(launch(step, rank,
                         {Algorithm::staged, &protocols::move_messages, random_.between(1, fifos)})
                      .call);
  };
  std::array<Posting, 3> sends{};
  std::array<Posting, 3> receives{};
  for (const int tag : {0, 1, 2}) {
    const Values input = values(random_.below(tag == 1 ? 8 : 140 * fifos));
    sends[tag] = posting(true, address(0, buffer(tag)), input.size(), 1, tag);
    receives[tag] = posting(false, address(1, buffer(tag)), input.size(), 0, tag);
    step.turns[0].operands.push_back(contents(sends[tag].data, input));
    step.turns[1].results.push_back(contents(receives[tag].data, input));
  }
  run(0, {1, {sends[1], sends[2]}, 2, false});
  run(0, {2, {sends[0]}, 1, false});
  for (const std::uint64_t request : {1, 2}) run(0, waiting_for(request));

  const bool blocks = random_.one_in(3);
  run(1, {blocks ? 0U : 2U, {receives[0]}, 1, blocks});
  run(1, {1, {receives[1]}, 1, false});
  for (const std::uint64_t request : {2, 1}) run(1, waiting_for(request));
  run(1, {0, {receives[2]}, 1, true});
  return step;
}

/// In a ring, message 0 is sent before message 1, but received only once that has arrived. Several
/// kernels wait at once, and beside them a blocking call passes message 2.
Step Writer::requests() {
  constexpr int kMessages = 3;
  Step step{"requests"};
  const int fifos = static_cast<int>(geometry_.layout.fifo_count);
  const int distance = random_.below(ranks_);
  std::array<std::vector<Values>, kMessages> inputs;
  for (auto& by_rank : inputs)
    by_rank = values_by_rank(random_.below(random_.pick({8, 100 * fifos})));

  for (int rank = 0; rank < ranks_; ++rank) {
    const int from = (rank + ranks_ - distance) % ranks_;
    std::array<Posting, kMessages> sends{};
    std::array<Posting, kMessages> receives{};
    for (int index = 0; index < kMessages; ++index) {
      const std::size_t count = inputs[index][rank].size();
      const int tag = kMessages - 1 - index;
      sends[index] =
          posting(true, address(rank, buffer(2 * index)), count, (rank + distance) % ranks_, tag);
      receives[index] = posting(false, address(rank, buffer(2 * index + 1)), count, from, tag);
      step.turns[rank].operands.push_back(contents(sends[index].data, inputs[index][rank]));
      step.turns[rank].results.push_back(contents(receives[index].data, inputs[index][from]));
    }
    const auto run = [&](const MessageWork& work) {
      work.put_into(
          launch(step, rank,
                 {Algorithm::staged, &protocols::move_messages, random_.between(1, fifos)})
              .call);
    };
    // The others wait for `request`, whose receive is `watched`.
    const auto run_together = [&](const MessageWork& first, std::uint64_t request,
                                  const Posting& watched) {
      Launch& added =
          launch(step, rank, {Algorithm::staged, &protocols::move_messages, shape_.most_blocks});
      added.kernel = Kernel::several;
      added.awaited_request = request;
      first.put_into(added.call);
      added.call.output = watched.data;
      added.call.bytes = watched.envelope.bytes;
    };
    run({1, {sends[0]}, 1, false});
    run({2, {sends[1], receives[1]}, 2, false});
    run_together(waiting_for(2), 2, receives[1]);
    // A call with one message may get the stripes to itself, whatever its grid.
    const bool only_receives = !random_.one_in(3);
    run({3, {receives[0], sends[2]}, only_receives ? 2 : 1, false});
    run_together(
        {0, {only_receives ? receives[2] : sends[2], receives[2]}, only_receives ? 1 : 2, true}, 3,
        receives[0]);
    for (const std::uint64_t request : {3, 1}) run(waiting_for(request));
  }
  return step;
}

}  // namespace symmem::sim
