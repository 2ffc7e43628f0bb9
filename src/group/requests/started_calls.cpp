#include "group/requests/started_calls.hpp"

#include <limits>
#include <utility>

#include "bootstrap/interruption.hpp"
#include "bootstrap/polling.hpp"
#include "group/failure/diagnosis.hpp"
#include "group/group_state.hpp"
#include "support/errors.hpp"

namespace symmem::detail {
namespace {

std::uint64_t monotonic_ns() {
  return device::ThisBlock{}.now_ns();
}

}  // namespace

class StartedCalls::Started final : public RequestState {
 public:
  Started(StartedCalls& calls, CallBody work, const Options& given)
      : body(std::move(work)), options(given), calls_(calls) {}

  void poll() override {
    if (started_ns.exchange(0) != 0) calls_.progress_.hurry();
  }

  void block(std::optional<Duration> timeout) override {
    if (calls_.has_called()) {
      reject("wait: this thread is in an earlier call on the lane; finish that first");
    }
    if (!timeout) return calls_.work_until([&] { return is_done(); });
    // This thread could not leave a collective that it had begun.
    poll();
    bool has_ended = false;
    try {
      has_ended = poll_until(*timeout, [&] { return is_done(); });
    } catch (const Error&) {
      calls_.progress_.note_interruption();
      return block(std::nullopt);
    }
    if (!has_ended) throw still_pending(calls_.group_, *timeout);
  }

  bool cancel() override {
    const int rank = calls_.group_.world_rank;
    calls_.progress_.give_up(
        {ErrorCode::aborted, concat("rank ", rank, " cancelled a collective"), rank});
    block(std::nullopt);
    return error() != nullptr;
  }

  void watch(const Group&, std::function<void()> callback) override {
    started_ns = 0;
    calls_.progress_.add_callback(*this, std::move(callback));
  }

  CallBody body;
  const Options options;
  /// Zero once it is clear that its caller is not about to run it.
  std::atomic<std::uint64_t> started_ns = monotonic_ns();

 private:
  StartedCalls& calls_;
};

StartedCalls::StartedCalls(GroupState& group, Lane& lane) noexcept
    : group_(group), progress_(*group.progress), lane_(lane) {}

std::shared_ptr<RequestState> StartedCalls::start(CallBody body, const Options& options) {
  const auto call = std::make_shared<Started>(*this, std::move(body), options);
  {
    const std::scoped_lock lock(mutex_);
    if (progress_.is_stopping()) group_.supervisor->check("start");
    waiting_.push_back(call);
    ++lane_.unfinished;
  }
  progress_.expect_work();
  return call;
}

std::shared_ptr<StartedCalls::Started> StartedCalls::take(const void* runner,
                                                          std::uint64_t started_before_ns) {
  const std::scoped_lock lock(mutex_);
  if (runner_ != nullptr || waiting_.empty() || waiting_.front()->started_ns > started_before_ns) {
    return nullptr;
  }
  runner_ = runner;
  std::shared_ptr<Started> call = std::move(waiting_.front());
  waiting_.pop_front();
  return call;
}

std::exception_ptr StartedCalls::run(Started& call) const noexcept {
  try {
    if (const std::optional<Error> cause = progress_.ending()) throw Error(*cause);
    call.body(call.options);
    return nullptr;
  } catch (const Error&) {
    if (group_.supervisor->is_closed()) return std::make_exception_ptr(progress_.cancellation());
    return std::current_exception();
  } catch (...) {
    // The peers must not pair a call that it left out with this rank's next.
    group_.count_rejection(Scope::collective, call.options);
    return std::current_exception();
  }
}

void StartedCalls::retire(Started& call, std::exception_ptr error) {
  call.body = nullptr;  // This may drop the group.
  progress_.finish(call, std::move(error));
  if (!progress_.is_stopping()) --lane_.unfinished;
  runner_ = nullptr;
}

template <class IsOver>
void StartedCalls::work_until(IsOver is_over) {
  for (std::uint64_t since = 0; !is_over();) {
    if (const auto call = take(this_context(), std::numeric_limits<std::uint64_t>::max())) {
      retire(*call, run(*call));
      since = 0;
      continue;
    }
    // The call that is running has a deadline of its own.
    if (since == 0) since = monotonic_ns();
    const std::uint64_t waited = monotonic_ns() - since;
    if (waited > kLongWaitNs && is_interrupted()) progress_.note_interruption();
    rest_or_yield(waited);
  }
}

void StartedCalls::drain() {
  if (has_called()) return;
  work_until([&] { return lane_.unfinished == 0 || progress_.is_stopping(); });
}

bool StartedCalls::claim_lane() {
  // Acquire: pairs with the end of the call before.
  const auto try_claim = [&] { return !lane_.is_busy.exchange(true, std::memory_order_acquire); };
  if (is_inside_wait()) return lane_.unfinished == 0 && try_claim();
  if (has_called()) {
    // Another thread may have been in a call when this one was started.
    work_until([&] {
      if (progress_.is_stopping()) group_.supervisor->check("");
      return try_claim();
    });
    return true;
  }
  do {
    drain();
    group_.supervisor->check("");
    if (try_claim()) return true;
  } while (lane_.unfinished != 0);
  return false;
}

Pace StartedCalls::advance() {
  // Its caller gets from starting a call to waiting for it well within this.
  constexpr std::uint64_t kGraceNs = 200'000;
  if (!on_fiber_) {
    {
      const std::scoped_lock lock(mutex_);
      if (runner_ != nullptr) return Pace::attended;
      if (waiting_.empty()) return Pace::idle;
    }
    try {
      if (!fiber_) fiber_.emplace([this] { fiber_error_ = run(*on_fiber_); });
    } catch (const Error& error) {
      progress_.give_up(error);
      stop(error);
      return Pace::moving;
    }
    on_fiber_ = take(fiber_->context(), monotonic_ns() - kGraceNs);
    if (!on_fiber_) return Pace::attended;
  }
  if (const std::optional<std::uint64_t> waited = fiber_->resume()) {
    return waited == 0 ? Pace::moving : Pace::stalled;
  }
  retire(*std::exchange(on_fiber_, nullptr), std::exchange(fiber_error_, nullptr));
  return Pace::moving;
}

bool StartedCalls::is_busy() {
  return lane_.unfinished != 0;
}

void StartedCalls::stop(const Error& cause) {
  std::unique_lock lock(mutex_);
  const auto calls = std::exchange(waiting_, {});
  lane_.unfinished -= calls.size();
  lock.unlock();
  for (const std::shared_ptr<Started>& call : calls) {
    call->body = nullptr;
    progress_.finish(*call, std::make_exception_ptr(cause));
  }
}

}  // namespace symmem::detail
