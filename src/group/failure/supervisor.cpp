#include "group/failure/supervisor.hpp"

#include <utility>

#include "group/failure/fault_text.hpp"
#include "support/errors.hpp"

namespace symmem::detail {

using device::detail::FaultSlot;
using device::detail::load_acquire;
using device::detail::store_release;

Supervisor::Supervisor(Team& team, device::detail::Health& health, Hooks hooks)
    : team_(team), health_(health), hooks_(std::move(hooks)) {}

void Supervisor::check_is_open(std::string_view action) const {
  if (is_forked_copy()) reject_forked_copy(action);
  if (is_closed_) reject(action, ": the group is closed; form a new one");
}

void Supervisor::check(std::string_view action) {
  check_is_open(action);
  poll_failures();
  if (const std::optional<Error> cause = failure()) throw prefixed(action, *cause);
}

void Supervisor::admit(std::string_view action) {
  check(action);
  if (!is_suspended()) return;
  detail::fail(ErrorCode::unavailable, action,
               ": the group is suspended; call resume() on every rank first");
}

void Supervisor::check_all_present(std::string_view action) {
  admit(action);
  for (int peer = 0; peer < team_.size(); ++peer) {
    if (!team_.is_gone(peer)) continue;
    fail(prefixed(action, hooks_.why_gone(peer)));
    check(action);
  }
}

void Supervisor::check_expiry(std::string_view action) {
  if (const std::optional<Error> expiry = take_expiry()) throw prefixed(action, *expiry);
}

std::optional<Error> Supervisor::take_expiry() {
  FaultSlot& slot = health_.expired_signal;
  const std::scoped_lock lock(mutex_);
  // Acquire: pairs with the release in report(). Release: the fault is read before the next one is
  // written.
  if (load_acquire(&slot.written) == 0) return std::nullopt;
  Error expiry = hooks_.explain(slot.fault);
  if (hooks_.acknowledge_expiry()) store_release(&slot.written, 0U);
  return expiry;
}

void Supervisor::fail(const Error& cause) {
  if (is_forked_copy()) return;
  const std::scoped_lock lock(mutex_);
  if (failure_) return;
  hooks_.contain(cause);
  failure_ = cause;
  store_release(&health_.stopped, 1U);
  team_.announce_failure(cause);
}

void Supervisor::retire(const Error& cause) {
  check_is_open("shrink");
  poll_failures();
  fail(cause);
}

void Supervisor::close() noexcept {
  is_closed_ = true;
  store_release(&health_.stopped, 1U);
}

void Supervisor::silence() noexcept {
  const std::scoped_lock lock(notify_mutex_);
  hooks_.notify = nullptr;
}

void Supervisor::tick() {
  // Should this thread get stuck below, kernels must still reach their deadlines. Relaxed: the
  // heartbeat orders nothing.
  device::detail::store_relaxed(&health_.heartbeat, 0U);
  poll_failures();
  for (int peer = 0; peer < team_.size(); ++peer) {
    if (peer == team_.rank() || !team_.is_gone(peer)) continue;
    // Release: passes on all that the peer wrote before it went. Only this thread writes the word.
    std::uint32_t& word = health_.gone[peer / 32];
    store_release(&word, word | 1U << peer % 32);
  }
  const std::optional<Error> cause = failure();
  const std::scoped_lock lock(notify_mutex_);
  if (cause && hooks_.notify) std::exchange(hooks_.notify, nullptr)(*cause);
  device::detail::store_relaxed(&health_.heartbeat, 2 * ++ticks_ + 1);
}

/// A rank that has left in good order fails only those who still need it.
void Supervisor::poll_failures() {
  // Acquire: pairs with the release in report(). The waits that closing has ended are no failure,
  // which would keep the peers from receiving what this rank has sent.
  if (load_acquire(&health_.fatal.written) != 0 && !is_closed_ && !failure()) {
    const std::optional<Error> expiry =
        health_.fatal.fault.status == device::detail::Status::stopped ? take_expiry()
                                                                      : std::nullopt;
    fail(expiry ? Error(expiry->code(),
                        concat(expiry->what(), ". Rank ", team_.rank(),
                               " had queued work for its peers behind it"),
                        expiry->rank())
                : hooks_.explain(health_.fatal.fault));
  }
  for (int rank = 0; rank < team_.size(); ++rank) {
    if (const std::optional<Error> announced = team_.failure_of(rank)) fail(*announced);
  }
  for (int rank = 0; rank < team_.size(); ++rank) {
    if (team_.has_died(rank)) fail(hooks_.why_gone(rank));
  }
}

std::optional<Error> Supervisor::failure() const {
  const std::scoped_lock lock(mutex_);
  return failure_;
}

}  // namespace symmem::detail
