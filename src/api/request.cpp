#include <symmem/request.hpp>

#include <utility>

#include "group/failure/fault_text.hpp"
#include "group/group_access.hpp"
#include "group/group_state.hpp"
#include "group/requests/side_streams.hpp"
#include "group/requests/started_calls.hpp"
#include "support/errors.hpp"

namespace symmem {
namespace {

/// In a child of fork nothing would ever advance the request.
bool is_pending(const Group& group, const detail::RequestState& request, std::string_view action) {
  if (request.is_done()) return false;
  if (detail::GroupAccess::state(group).supervisor->is_forked_copy()) {
    detail::reject_forked_copy(action);
  }
  return true;
}

/// Whether it is done.
bool throw_if_failed(const detail::RequestState& request) {
  if (!request.is_done()) return false;
  if (request.error()) std::rethrow_exception(request.error());
  return true;
}

}  // namespace

Request::Request(const Group& group, std::shared_ptr<detail::RequestState> state) noexcept
    : group_(group), state_(std::move(state)) {}

bool Request::test() const {
  if (is_pending(group_, *state_, "test")) state_->poll();
  return throw_if_failed(*state_);
}

void Request::wait() const {
  if (is_pending(group_, *state_, "wait")) state_->wait(group_, std::nullopt);
  throw_if_failed(*state_);
}

void Request::wait(Stream stream) const {
  if (is_pending(group_, *state_, "wait")) state_->wait(group_, stream);
  throw_if_failed(*state_);
}

void Request::wait(Duration timeout) const {
  if (timeout.count() <= 0) {
    detail::reject("wait: the timeout must be positive; use test() to look without waiting");
  }
  if (is_pending(group_, *state_, "wait")) state_->block(timeout);
  throw_if_failed(*state_);
}

bool Request::cancel() const {
  return is_pending(group_, *state_, "cancel") && state_->cancel();
}

std::optional<int> Request::source() const {
  const bool is_known = group_.device().is_cuda() || (state_->is_done() && !state_->error());
  return is_known ? state_->source : std::nullopt;
}

void Request::on_completion(std::function<void()> callback) const {
  if (!callback) detail::reject("on_completion: the callback is empty; pass a function");
  if (!is_pending(group_, *state_, "on_completion")) return callback();
  state_->watch(group_, std::move(callback));
}

Request start(const Group& group, std::function<void(const Options&)> body,
              const Options& options) {
  using namespace detail;
  GroupState& state = GroupAccess::state(group);
  if (!state.supervisor->is_healthy()) state.supervisor->admit("start");
  try {
    state.lanes->check(options.lane);
    if (!body) reject("the body is empty; pass a function");
  } catch (const Error& error) {
    state.count_rejection(Scope::collective, options);
    throw prefixed("start", error);
  }
  if (state.side_streams != nullptr) return {group, state.side_streams->start(body, options)};
  return {group, (*state.lanes)[options.lane].started->start(std::move(body), options)};
}

}  // namespace symmem
