// The calls that make memory symmetric in a group: rendezvous, and the registration of pools.

#include <functional>
#include <memory>
#include <utility>

#include <symmem/group.hpp>

#include "group/group_state.hpp"
#include "support/errors.hpp"

namespace symmem {
namespace {

using detail::GroupState;
using detail::PoolState;
using detail::RegisteredPools;
using detail::Step;

void sync(GroupState& state, std::string_view action, PoolState& pool, std::size_t reserved_bytes,
          const Options& options) {
  RegisteredPools::Draft draft;
  state.set_up(
      action, options,
      [&](Step& step) {
        const RegisteredPools::Member member = state.registered_pools->identify(step, pool);
        state.space->sweep();
        if (detail::Registry* registry = state.mapper->registry()) registry->collect(step);
        pool.reserve(reserved_bytes);
        draft = state.registered_pools->prepare_sync(step, member);
      },
      [&] { state.registered_pools->commit(std::move(draft)); });
}

}  // namespace

detail::WindowBase Group::rendezvous_bytes(const detail::Bytes& bytes,
                                           const Options& options) const {
  GroupState& state = *state_;
  if (!state.supervisor->is_healthy()) state.supervisor->admit("rendezvous");
  std::shared_ptr<const detail::WindowState> window;
  if (bytes.allocation) window = state.windows->find(*bytes.allocation, bytes.size);
  if (window) return {state_, std::move(window), bytes};

  detail::WindowCache::Draft draft;
  std::optional<detail::WindowCache::Request> request;
  state.set_up(
      "rendezvous", options,
      [&](Step& step) {
        if (!bytes.allocation) detail::reject("the buffer was never allocated; use allocate()");
        if (bytes.allocation->is_inherited()) {
          detail::reject("the buffer belongs to the process that this one was forked from; ",
                         "allocate a new one in the child");
        }
        state.check_belongs(*bytes.allocation->pool);
        const std::uint64_t capture = state.runtime().capture_of(options.stream);
        detail::Allocation& allocation = *bytes.allocation;
        const std::byte* start = allocation.segment->memory->data() + allocation.offset;
        request.emplace(detail::WindowCache::Request{
            allocation, static_cast<std::size_t>(bytes.data - start), bytes.size,
            capture != 0 && capture != detail::Runtime::kForeignCapture});
        draft = state.windows->exchange(step, *request);
      },
      [&] {
        window = state.windows->commit(std::move(draft), *request);
        state.log.info("a buffer of ", window->size, " bytes is symmetric, as window ",
                       window->number, window->multicast != nullptr ? ", with multicast" : "");
      },
      {.bytes = bytes.size, .allows_capture = true});
  return {state_, std::move(window), bytes};
}

void Group::register_pool(const Pool& pool, Registration registration, NewSegments new_segments,
                          const Options& options) const {
  RegisteredPools::Member member{pool.state_, registration, nullptr};
  if (new_segments == NewSegments::immediate) {
    // The pool calls this, so it is alive; the group may be gone.
    member.on_growth = std::make_shared<const std::function<void()>>(
        [weak = std::weak_ptr(state_), grown = pool.state_.get(), registration,
         timeout = options.timeout] {
          const auto state = weak.lock();
          if (!state) return;
          if (registration == Registration::local) return state->sync_local_pool(*grown);
          sync(*state, "sync_pool", *grown, 0, {.timeout = timeout});
        });
  }
  RegisteredPools::Draft draft;
  state_->set_up(
      "register_pool", options,
      [&](Step& step) {
        if (registration > Registration::local || new_segments > NewSegments::immediate) {
          detail::reject("the mode is not a Registration and a NewSegments");
        }
        state_->check_belongs(*pool.state_);
        draft = state_->registered_pools->prepare_admission(step, member);
      },
      [&] { state_->registered_pools->admit(std::move(member), std::move(draft)); });
}

void Group::deregister_pool(const Pool& pool, const Options& options) const {
  RegisteredPools::Member member;
  state_->set_up(
      "deregister_pool", options,
      [&](Step& step) {
        member = state_->registered_pools->identify(step, *pool.state_);
        state_->wait_for_queued_calls();
      },
      [&] { state_->registered_pools->remove(member); });
  if (detail::Registry* registry = state_->mapper->registry()) {
    state_->set_up(
        "deregister_pool", options,
        [&](Step& step) {
          step.gather({});  // Every rank has now said what it released.
          state_->space->sweep();
          registry->collect(step);
        },
        [] {});
  }
}

void Group::sync_pool(const Pool& pool, const Options& options) const {
  sync(*state_, "sync_pool", *pool.state_, 0, options);
}

void Group::reserve(const Pool& pool, std::size_t bytes, const Options& options) const {
  sync(*state_, "reserve", *pool.state_, bytes, options);
}

std::optional<Registration> Group::registration_of(const void* address) const {
  return state_->registered_pools->registration_of(address);
}

}  // namespace symmem
