#include "cli/bench/late_timer.hpp"

#include <algorithm>
#include <chrono>
#include <vector>

namespace symmem::cli {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_now() {
  return std::chrono::duration<double>(Clock::now().time_since_epoch()).count();
}

/// A late rank is computing. One that slept would also be timed waking its core.
void stay_busy(Duration duration) {
  const auto start = Clock::now();
  while (Clock::now() - start < duration) {
  }
}

}  // namespace

LateTimer::LateTimer(selftest::RankContext& context, const HostGroup& host_group,
                     const Placement& placement, const GraphTimer* graph_timer, Duration lateness)
    : context_(context), host_group_(host_group), graph_timer_(graph_timer), lateness_(lateness) {
  if (graph_timer == nullptr) return;
  for (auto* event : {&start_, &arrival_, &end_}) {
    *event = context.runtime().make_event(detail::Runtime::Timing::on);
  }
  origin_ = start_.get();
  if (placement.kind == RankKind::threads && placement.gpus == 1) {
    const std::size_t address = is_late() ? reinterpret_cast<std::uintptr_t>(origin_) : 0;
    origin_ = reinterpret_cast<const detail::Event*>(host_group.total(address));
  }
  const Buffer<std::uint32_t> word = context.group().allocate<std::uint32_t>(1);
  context.fill(word.data(), sizeof(std::uint32_t), std::byte{0});
  released_ = context.group().rendezvous(word, context.options());
}

LateTiming LateTimer::time(std::span<std::byte> input, const std::function<void()>& call) {
  constexpr Duration kTotalLateness = std::chrono::milliseconds(100);
  const auto calls =
      static_cast<std::size_t>(std::clamp<Duration::rep>(kTotalLateness / lateness_, 9, 101));
  // A first call may set something up, which must not wait for a stream that is held back.
  host_group_.barrier();
  call();
  context_.synchronize();

  std::vector<double> arrivals;
  std::vector<double> seconds;
  const std::function<void()> rewrite_and_call = [&] {
    bench::rewrite(input, seconds.size());
    call();
  };
  while (seconds.size() < calls) {
    const Times own =
        graph_timer_ != nullptr ? time_on_device(call) : time_on_host(rewrite_and_call);
    arrivals.push_back(host_group_.slowest(is_late() ? own.arrival : 0));
    seconds.push_back(host_group_.slowest(own.end) - arrivals.back());
  }
  return {{bench::median(seconds), 1, calls}, bench::median(arrivals)};
}

LateTimer::Times LateTimer::time_on_host(const std::function<void()>& call) const {
  // Ranks leave a barrier at different times, so those that share a clock take one start from it.
  const double latest = host_group_.slowest(seconds_now());
  const double start = selftest::spans_hosts(context_.group()) ? seconds_now() : latest;
  if (is_late()) stay_busy(lateness_);
  const double arrival = seconds_now();
  call();
  if (context_.group().device().is_cuda()) context_.synchronize();
  return {arrival - start, seconds_now() - start};
}

LateTimer::Times LateTimer::time_on_device(const std::function<void()>& call) {
  // The late rank's call is queued before it is released, so that its launch is not counted.
  ++calls_;
  graph_timer_->start_together([&] {
    start_->record(context_.stream());
    if (is_late()) {
      released_->wait_until(0, 0, Compare::equal, calls_, context_.options());
      arrival_->record(context_.stream());
    }
    call();
    end_->record(context_.stream());
  });
  if (is_late()) {
    start_->wait();
    stay_busy(lateness_);
    const detail::Runtime& runtime = context_.runtime();
    runtime.write_value(released_->local().data(), calls_, runtime.service_stream());
  }
  context_.synchronize();
  host_group_.barrier();  // A rank that has no message from rank 0 can end before that starts.
  return {is_late() ? arrival_->seconds_since(*origin_) : 0, end_->seconds_since(*origin_)};
}

}  // namespace symmem::cli
