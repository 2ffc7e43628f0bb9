#include <vector>

#include "selftest/all_reduce_rig.hpp"
#include "selftest/sections.hpp"
#include "support/errors.hpp"

namespace symmem::selftest {
namespace {

void replay_all_reduces(Workbench& bench, int replays, SectionResult& section) {
  const std::vector<AllReduceCase> calls = {
      {.count = 257, .algorithm = Algorithm::packet, .placement = Placement::ordinary},
      {.type = DataType::bfloat16, .count = 20'001, .algorithm = Algorithm::one_shot},
      {.count = 100'003, .algorithm = Algorithm::two_shot},
      {.count = 100'003, .algorithm = Algorithm::staged, .placement = Placement::ordinary}};
  AllReduceRig rig(bench, std::size_t{1} << 20);
  std::vector<Graph> graphs;
  graphs.reserve(calls.size());
  for (const AllReduceCase& call : calls) {
    graphs.push_back(bench.capture([&] { rig.enqueue(call); }));
  }
  bench.meet_on_host();

  // The eager call moves the epochs on by an amount that no graph could have recorded.
  const AllReduceCase eager = {.type = DataType::int32, .count = 33};
  for (int replay = 0; replay < replays; ++replay) {
    for (std::size_t index = 0; index < calls.size(); ++index) {
      rig.load(calls[index]);
      bench.replay(graphs[index]);
      record(section, detail::concat("replay ", replay, " of ", describe(calls[index])),
             rig.check_result());
    }
    record(section, "an eager call between replays", rig.run(eager));
  }
}

/// One graph passes a message to the next rank, which keeps a copy of it.
void replay_ring(Workbench& bench, int replays, SectionResult& section) {
  constexpr std::size_t kWords = 64;
  const Group& group = bench.group();
  const int next = (group.rank() + 1) % group.size();
  const int previous = (group.rank() + group.size() - 1) % group.size();
  const auto window =
      group.rendezvous(group.allocate<std::int32_t>(3 * kWords, bench.stream()), bench.options());
  const auto outbox = window.slice(0, kWords).local();
  const auto inbox = window.slice(kWords, kWords);
  const auto kept = window.slice(2 * kWords, kWords).local();

  const Graph graph = bench.capture([&] {
    copy(group, outbox, inbox.peer(next), bench.options());
    window.signal(next, 1, bench.options());
    window.wait(previous, 1, bench.options());
    copy(group, inbox.local(), kept, bench.options());
    window.barrier(0, bench.options());
    barrier(group, bench.options());
  });
  bench.meet_on_host();

  for (int replay = 0; replay < replays; ++replay) {
    const Inputs inputs = {DataType::int32, kWords, static_cast<std::uint64_t>(replay)};
    bench.upload(outbox.data(), generate(inputs, group.rank()));
    bench.replay(graph);
    bench.synchronize();
    record(section, detail::concat("replay ", replay, " of a ring of copies and signals"),
           compare(bench.download(kept.data(), kept.size_bytes()), generate(inputs, previous),
                   sizeof(std::int32_t)));
  }
}

}  // namespace

void check_graph_replay(Workbench& bench, Depth depth, SectionResult& section) {
  const int replays = depth == Depth::quick ? 2 : 20;
  replay_all_reduces(bench, replays, section);
  replay_ring(bench, replays, section);
}

}  // namespace symmem::selftest
