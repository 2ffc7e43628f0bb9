#include <vector>

#include "selftest/all_reduce_runner.hpp"
#include "selftest/sections.hpp"
#include "support/errors.hpp"

namespace symmem::selftest {
namespace {

void replay_all_reduces(RankContext& context, int replays, SectionResult& section) {
  const std::vector<AllReduceCase> calls = {
      {.count = 257, .algorithm = Algorithm::packet, .placement = Placement::ordinary},
      {.type = DataType::bfloat16, .count = 20'001, .algorithm = Algorithm::one_shot},
      {.count = 100'003, .algorithm = Algorithm::two_shot},
      {.count = 100'003, .algorithm = Algorithm::staged, .placement = Placement::ordinary}};
  AllReduceRunner runner(context, std::size_t{1} << 20);
  std::vector<Graph> graphs;
  graphs.reserve(calls.size());
  for (const AllReduceCase& call : calls) {
    graphs.push_back(context.capture([&] { runner.enqueue(call); }));
  }
  context.meet_on_host();

  // The eager call moves the epochs on by an amount that no graph could have recorded.
  const AllReduceCase eager = {.type = DataType::int32, .count = 33};
  for (int replay = 0; replay < replays; ++replay) {
    for (std::size_t index = 0; index < calls.size(); ++index) {
      runner.load(calls[index]);
      context.replay(graphs[index]);
      record(section, detail::concat("replay ", replay, " of ", describe(calls[index])),
             runner.check_result());
    }
    record(section, "an eager call between replays", runner.run(eager));
  }
}

/// One graph passes a message to the next rank, which keeps a copy of it.
void replay_ring(RankContext& context, int replays, SectionResult& section) {
  constexpr std::size_t kWords = 64;
  const Group& group = context.group();
  const int next = (group.rank() + 1) % group.size();
  const int previous = (group.rank() + group.size() - 1) % group.size();
  const auto window = group.rendezvous(group.allocate<std::int32_t>(3 * kWords, context.stream()),
                                       context.options());
  const auto outbox = window.slice(0, kWords).local();
  const auto inbox = window.slice(kWords, kWords);
  const auto kept = window.slice(2 * kWords, kWords).local();

  const Graph graph = context.capture([&] {
    copy(group, outbox, inbox.peer(next), context.options());
    window.signal(next, 1, context.options());
    window.wait(previous, 1, context.options());
    copy(group, inbox.local(), kept, context.options());
    window.barrier(0, context.options());
    barrier(group, context.options());
  });
  context.meet_on_host();

  for (int replay = 0; replay < replays; ++replay) {
    const Inputs inputs = {DataType::int32, kWords, static_cast<std::uint64_t>(replay)};
    context.upload(outbox.data(), generate(inputs, group.rank()));
    context.replay(graph);
    context.synchronize();
    record(section, detail::concat("replay ", replay, " of a ring of copies and signals"),
           compare(context.download(kept.data(), kept.size_bytes()), generate(inputs, previous),
                   sizeof(std::int32_t)));
  }
}

}  // namespace

void check_graph_replay(RankContext& context, Depth depth, SectionResult& section) {
  const int replays = depth == Depth::quick ? 2 : 20;
  replay_all_reduces(context, replays, section);
  replay_ring(context, replays, section);
}

}  // namespace symmem::selftest
