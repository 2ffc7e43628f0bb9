#include "bench/gpu_peers/race.hpp"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <functional>
#include <mutex>
#include <nlohmann/json.hpp>
#include <thread>

#include "cli/bench/operations.hpp"
#include "cli/status.hpp"
#include "support/errors.hpp"

namespace symmem::bench {
namespace {

/// The peers' kernels have no deadlines, and only the end of the process stops one. This ends it if
/// a step takes too long, and says whose that was.
class Watchdog {
 public:
  void begin(std::string step) {
    const std::scoped_lock lock(mutex_);
    step_ = std::move(step);
    changed_.notify_one();
  }

 private:
  void watch(const std::stop_token& stop) {
    constexpr auto kLongestStep = std::chrono::seconds(3);
    std::unique_lock lock(mutex_);
    while (!stop.stop_requested()) {
      const std::string step = step_;
      if (changed_.wait_for(lock, stop, kLongestStep, [&] { return step_ != step; })) continue;
      if (stop.stop_requested()) return;
      cli::say(step, " did not finish; is something else running on the GPU?");
      std::_Exit(cli::kFailure);
    }
  }

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::string step_;
  std::jthread thread_{std::bind_front(&Watchdog::watch, this)};
};

}  // namespace

Race::Race(selftest::RankContext& context, const cli::HostGroup& host_group, int sharers)
    : context_(context),
      host_group_(host_group),
      rank_{.number = context.group().rank(),
            .ranks = context.group().size(),
            .sharers = sharers,
            .stream = context.stream(),
            .allocate = std::bind_front(&Race::allocate, this)} {}

cli::Trial Race::make_trial(const char* operation, int tokens, int hidden, std::byte* input,
                            std::byte* output) {
  const cli::BenchRequest& request =
      requests_.emplace_back(cli::BenchRequest{.operation = &cli::find_operation(operation),
                                               .type = DataType::bfloat16,
                                               .in_place = input == output,
                                               .hidden = static_cast<std::size_t>(hidden)});
  const std::size_t bytes = tokens * request.hidden * size_of(request.type);
  return {request, context_, bytes, input, output, selftest::Values::summable};
}

void Race::enter(const std::string& library, const peers::Variant& variant,
                 const cli::Workload& workload) {
  entrants_.push_back({library, variant, &workload});
}

nlohmann::ordered_json Race::run(cli::GraphTimer& timer) const {
  Watchdog watchdog;
  std::vector<selftest::Graph> graphs;
  std::vector<std::size_t> wrong;
  for (const auto& [library, variant, workload] : entrants_) {
    watchdog.begin(library + " " + variant.setting);
    // Capturing loads the kernels, which must not happen while a peer's are waiting.
    workload->prepare();
    graphs.push_back(timer.prepare(variant.enqueue));
    host_group_.barrier();
    const auto& checked = variant.enqueue_whole ? variant.enqueue_whole : variant.enqueue;
    wrong.push_back(host_group_.total(workload->check(host_group_, checked)));
  }

  std::vector<std::vector<double>> seconds(graphs.size());
  for (std::size_t round = 0; round < cli::kConcurrentRanks.replays; ++round) {
    for (std::size_t at = 0; at < graphs.size(); ++at) {
      watchdog.begin(detail::concat(entrants_[at].library, " ", entrants_[at].variant.setting,
                                    " in round ", round));
      seconds[at].push_back(timer.time_once(graphs[at]));
    }
  }

  nlohmann::ordered_json line = {{"ranks", rank_.ranks},
                                 {"bytes", entrants_[0].workload->bytes()},
                                 {"time_us", median(seconds[0]) * 1e6},
                                 {"wrong", wrong[0]},
                                 {"peers", nlohmann::ordered_json::array()}};
  for (std::size_t at = 1; at < entrants_.size(); ++at) {
    line["peers"].push_back({{"library", entrants_[at].library},
                             {"setting", entrants_[at].variant.setting},
                             {"time_us", median(seconds[at]) * 1e6},
                             {"wrong", wrong[at]}});
  }
  return line;
}

Window<std::byte> Race::make_window(std::size_t bytes, const std::vector<std::byte>& contents) {
  const Group& group = context_.group();
  const auto buffer = group.allocate<std::byte>(std::max(bytes, contents.size()));
  context_.fill(buffer.data(), buffer.size(), std::byte{0});
  context_.upload(buffer.data(), contents);
  return windows_.emplace_back(group.rendezvous(buffer, context_.options()));
}

peers::Addresses Race::allocate(std::size_t bytes, const std::vector<std::byte>& contents) {
  const Window<std::byte> window = make_window(bytes, contents);
  peers::Addresses addresses;
  for (int peer = 0; peer < rank_.ranks; ++peer) addresses.push_back(window.peer(peer).data());
  return addresses;
}

}  // namespace symmem::bench
