#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include "exec/cpu/fiber.hpp"
#include "group/requests/progress.hpp"

namespace symmem::detail {

struct Lane;

using CallBody = std::function<void(const Options&)>;

/// The collectives that have been started on one lane of a host group. They run in order: on a
/// thread that waits for one of them, or else on a fiber of the progress thread.
class StartedCalls final : public Activity {
 public:
  StartedCalls(GroupState& group, Lane& lane) noexcept;

  std::shared_ptr<RequestState> start(CallBody body, const Options& options);
  /// Blocks until all have ended, unless one of them is what called.
  void drain();
  /// Sets Lane::is_busy for a call, when its turn has come. False if another call that was not
  /// started has the lane.
  [[nodiscard]] bool claim_lane();

  Pace advance() override;
  void stop(const Error& cause) override;
  [[nodiscard]] bool is_busy() override;
  [[nodiscard]] bool has_called() const noexcept override { return runner_ == this_context(); }

 private:
  class Started;

  template <class IsOver>
  void work_until(IsOver is_over);
  /// The next to run, unless one is running or it was started after that time.
  std::shared_ptr<Started> take(const void* runner, std::uint64_t started_before_ns);
  std::exception_ptr run(Started& call) const noexcept;
  void retire(Started& call, std::exception_ptr error);

  GroupState& group_;
  Progress& progress_;
  Lane& lane_;

  std::mutex mutex_;
  std::deque<std::shared_ptr<Started>> waiting_;
  /// The context that is running one; null if none is.
  std::atomic<const void*> runner_ = nullptr;

  // The progress thread's.
  std::optional<Fiber> fiber_;
  std::shared_ptr<Started> on_fiber_;
  std::exception_ptr fiber_error_;
};

}  // namespace symmem::detail
