#include "protocol/letters.hpp"
#include "simulator/writer.hpp"

// What one host's ranks do around a transfer. The simulator has one host, and no engine.
namespace symmem::sim {

/// Each rank gives some floats of a parcel, and takes the sum. Now and then a second host's letter
/// is missing.
Step Writer::letters() {
  using detail::LetterWork;
  constexpr std::uint32_t kLetterBytes = detail::Letter::kPayloadAt + kLinePair;
  const int hosts = random_.one_in(4) ? 2 : 1;
  Step step{.name = "letters", .must_fail = hosts == 2};
  const std::size_t count = random_.between(1, 9);
  const std::size_t given = random_.between(1, static_cast<int>(count));
  const auto bytes = static_cast<std::uint32_t>(count * sizeof(float));
  const std::size_t area = fresh_window((hosts + 1) * std::size_t{kLetterBytes});
  Values total(count);
  for (int rank = 0; rank < ranks_; ++rank) {
    const Values own = values(given);
    const std::size_t first = rank % (count - given + 1);
    for (std::size_t index = 0; index < given; ++index) total[first + index] += own[index];
    const detail::Parcel parcel{.bytes = bytes,
                                .given_at = static_cast<std::uint32_t>(first * sizeof(float)),
                                .given_bytes = static_cast<std::uint32_t>(given * sizeof(float)),
                                .taken_bytes = bytes};
    for (const auto stage : {LetterWork::Stage::write, LetterWork::Stage::read}) {
      Launch& run =
          launch(step, rank, {Algorithm::packet, &protocols::pass_letters}, buffer(0), buffer(1));
      run.inputs = on_all_ranks(area);
      run.call.set(LetterWork{stage, 0, hosts, kLetterBytes, parcel});
    }
    step.turns[rank].operands = {contents(address(rank, buffer(0)), own),
                                 contents(address(rank, buffer(1)), Values(count, -1))};
  }
  for (int rank = 0; rank < ranks_; ++rank) {
    step.turns[rank].results = {contents(address(rank, buffer(1)), total)};
  }
  return step;
}

/// Each rank opens the envelope that it has filled, or one that nobody has.
Step Writer::envelopes() {
  Step step{.name = "envelopes", .must_fail = random_.one_in(4)};
  const std::size_t count = random_.between(1, 9);
  const std::size_t letter = fresh_window(kLinePair + count * sizeof(float));
  for (int rank = 0; rank < ranks_; ++rank) {
    const Values own = values(count);
    for (const bool is_send : {true, false}) {
      if (is_send && step.must_fail) continue;
      detail::EnvelopeWork work{};
      work.count = 1;
      work.are_sent = work.postings[0].is_send = is_send;
      work.postings[0].data = address(rank, buffer(is_send ? 0 : 1));
      work.postings[0].envelope.bytes = count * sizeof(float);
      launch(step, rank, {Algorithm::packet, &protocols::pass_envelopes}, 0, letter).call.set(work);
    }
    step.turns[rank].operands = {contents(address(rank, buffer(0)), own),
                                 contents(address(rank, buffer(1)), Values(count, -1))};
    step.turns[rank].results = {contents(address(rank, buffer(1)), own)};
  }
  return step;
}

}  // namespace symmem::sim
