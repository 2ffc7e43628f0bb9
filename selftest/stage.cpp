#include "selftest/stage.hpp"

#include <algorithm>

#include "exec/limits.hpp"
#include "selftest/sections.hpp"
#include "support/errors.hpp"

namespace symmem::selftest {
namespace {

bool is_truthful(Algorithm used, Algorithm asked, const Scene& scene, bool has_multicast) {
  if (spans_hosts(scene.group())) return used == Algorithm::staged;
  if (used == Algorithm::automatic) return false;
  if (used == Algorithm::multicast) return asked == used && has_multicast;
  switch (asked) {
    case Algorithm::automatic: return true;
    case Algorithm::multicast: return !(has_multicast && scene.suits_switch);
    case Algorithm::copy_engine:
      return used == (scene.group().device().is_cuda() ? asked : Algorithm::one_shot);
    default: return used == asked;
  }
}

std::string describe_trial(const Trial& trial) {
  std::string text = detail::concat(trial.description, ", ", to_string(trial.algorithm));
  if (trial.max_blocks != 0) text += detail::concat(", at most ", trial.max_blocks, " blocks");
  return text;
}

}  // namespace

Stage::Stage(Workbench& bench, std::size_t capacity)
    : bench_(&bench),
      symmetric_(bench.group().rendezvous(
          bench.group().allocate<std::byte>(capacity, bench.stream()), bench.options())),
      ordinary_(bench.allocate(capacity)) {
  bench.meet_on_host();
}

Options Stage::options_for(const Trial& trial) const {
  return {.stream = bench_->stream(), .algorithm = trial.algorithm, .max_blocks = trial.max_blocks};
}

Verdict Stage::run(const Trial& trial) {
  Scene scene = next_scene();
  trial.set_up(scene);
  scene.load();
  const std::optional<Algorithm> used = scene.call(options_for(trial));
  bench_->synchronize();
  if (used && !is_truthful(*used, trial.algorithm, scene, symmetric_.has_multicast_support())) {
    return detail::concat("it claims to have used ", to_string(*used));
  }
  return scene.check();
}

Graph Stage::capture(const Trial& trial) {
  Scene scene = next_scene();
  trial.set_up(scene);
  return bench_->capture([&] { scene.call(options_for(trial)); });
}

Verdict Stage::replay(const Trial& trial, Graph graph) {
  Scene scene = next_scene();
  trial.set_up(scene);
  scene.load();
  bench_->replay(graph);
  bench_->synchronize();
  return scene.check();
}

std::size_t stage_capacity(Device device, Depth depth) noexcept {
  constexpr std::size_t kLeast = 8 * detail::kMiB;
  return depth == Depth::quick ? kLeast : std::max(kLeast, 4 * detail::staging_bytes(device));
}

void run_trials(Workbench& bench, Depth depth, const Trials& trials, SectionResult& section) {
  Stage stage(bench, stage_capacity(bench.group().device(), depth));
  std::vector<Graph> graphs(trials.size());
  for (std::size_t index = 0; index < trials.size() && has_graphs(bench.group()); ++index) {
    if (trials[index].is_replayed) graphs[index] = stage.capture(trials[index]);
  }
  bench.meet_on_host();

  const int replays = depth == Depth::quick ? 1 : 2;
  for (std::size_t index = 0; index < trials.size(); ++index) {
    const std::string description = describe_trial(trials[index]);
    record(section, description, stage.run(trials[index]));
    for (int replay = 0; replay < replays && graphs[index] != nullptr; ++replay) {
      record(section, "replay of " + description, stage.replay(trials[index], graphs[index]));
    }
  }
  // Calls between two ranks do not show that the others are done.
  bench.meet_on_host();
}

}  // namespace symmem::selftest
