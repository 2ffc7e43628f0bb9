#include "backend/together.hpp"

#include <algorithm>
#include <chrono>
#include <future>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "bootstrap/deadline.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"
#include "support/wire.hpp"

namespace symmem::detail {
namespace {

enum class Progress : std::uint8_t { running, late, done, failed };

struct Outcome {
  Progress progress = Progress::done;
  ErrorCode code = ErrorCode::system;
  std::string message = {};
};

Outcome attempt(const std::function<void()>& action) {
  try {
    action();
    return {};
  } catch (const Error& error) {
    return {Progress::failed, error.code(), error.what()};
  } catch (const std::exception& error) {
    return {Progress::failed, ErrorCode::system, error.what()};
  }
}

/// Every rank's progress. Throws the lowest rank's failure.
std::vector<Progress> share(Step& step, const Outcome& own) {
  std::vector<Progress> everyones;
  for (const Message& message : step.gather({encode(own.progress, own.code, own.message)})) {
    Outcome theirs;
    decode(message.bytes, theirs.progress, theirs.code, theirs.message);
    const int rank = static_cast<int>(everyones.size());
    if (theirs.progress == Progress::failed) {
      throw Error(theirs.code, concat("on rank ", rank, ", ", theirs.message), rank);
    }
    everyones.push_back(theirs.progress);
  }
  return everyones;
}

/// A call on a thread that is never joined.
class BackgroundCall {
 public:
  explicit BackgroundCall(std::function<void(const std::atomic<bool>&)> call) {
    std::promise<Outcome> promise;
    outcome_ = promise.get_future();
    std::thread([promise = std::move(promise), call = std::move(call),
                 is_abandoned = is_abandoned_]() mutable {
      Outcome outcome = attempt([&] { call(*is_abandoned); });
      call = nullptr;  // So that what it owns is released by the time that it counts as over.
      promise.set_value(std::move(outcome));
    }).detach();
  }
  BackgroundCall(const BackgroundCall&) = delete;
  BackgroundCall& operator=(const BackgroundCall&) = delete;
  ~BackgroundCall() {
    constexpr std::chrono::milliseconds kGrace{200};
    *is_abandoned_ = true;
    outcome_.wait_for(kGrace);
  }

  [[nodiscard]] Outcome poll(const Deadline& deadline) const {
    if (outcome_.wait_for(kPollInterval) == std::future_status::ready) return outcome_.get();
    return {deadline.has_passed() ? Progress::late : Progress::running};
  }

 private:
  std::shared_ptr<std::atomic<bool>> is_abandoned_ = std::make_shared<std::atomic<bool>>(false);
  std::shared_future<Outcome> outcome_;
};

}  // namespace

void together(Step& step, const std::function<void()>& action) {
  share(step, attempt(action));
}

void run_vendor_collective(Step& step, Duration timeout, std::string_view name,
                           std::function<void(const std::atomic<bool>&)> call) {
  const BackgroundCall background(std::move(call));
  const Deadline deadline(timeout);
  while (true) {
    const std::vector<Progress> everyones = share(step, background.poll(deadline));
    if (std::ranges::count(everyones, Progress::done) == std::ssize(everyones)) return;
    if (const auto late = std::ranges::find(everyones, Progress::late); late != everyones.end()) {
      const auto rank = static_cast<int>(late - everyones.begin());
      throw Error(
          ErrorCode::timeout,
          concat(name, " did not finish on rank ", rank, " within ", format_duration(timeout),
                 "; raise SYMMEM_TIMEOUT, or use another backend"),
          rank);
    }
  }
}

}  // namespace symmem::detail
