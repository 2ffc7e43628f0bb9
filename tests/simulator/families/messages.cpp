#include <array>
#include <cstdint>
#include <vector>

#include "simulator/writer.hpp"

namespace symmem::sim {
namespace {

using detail::MessageWork;
using detail::Posting;

Posting posting(bool is_send, std::byte* data, std::size_t count, int peer, int tag) {
  return {data, {count * sizeof(float), tag, 0, DataType::float32}, peer, is_send, false};
}

MessageWork waiting_for(std::uint64_t request) {
  return {request, {}, 0, true};
}

}  // namespace

/// A ring, or one message between two ranks while the others run ahead.
Step Writer::messages() {
  if (shape_.on_gpu && !random_.one_in(3)) return random_.one_in(3) ? overtaking() : requests();
  Step step{"messages"};
  const int fifos = static_cast<int>(geometry_.layout.fifo_count);
  const std::size_t count = random_.below(random_.pick({8, 140 * fifos}));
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
    added.call.set(work);
    if (shape_.on_gpu) continue;
    added.kernel = Kernel::frames;
    added.call.piece_bytes = random_.pick({detail::Frame::kInlineBytes, kLinePair});
  }
  return step;
}

/// A receive, blocking or not, takes a message from behind two with other tags.
Step Writer::overtaking() {
  Step step{"overtaking"};
  const int fifos = static_cast<int>(geometry_.layout.fifo_count);
  const auto run = [&](int rank, const MessageWork& work) {
    launch(step, rank, {Algorithm::staged, &protocols::move_messages, random_.between(1, fifos)})
        .call.set(work);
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
      launch(step, rank, {Algorithm::staged, &protocols::move_messages, random_.between(1, fifos)})
          .call.set(work);
    };
    // The others wait for `request`, whose receive is `watched`.
    const auto run_together = [&](const MessageWork& first, std::uint64_t request,
                                  const Posting& watched) {
      Launch& added =
          launch(step, rank, {Algorithm::staged, &protocols::move_messages, shape_.most_blocks});
      added.kernel = Kernel::several;
      added.awaited_request = request;
      added.call.set(first);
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
