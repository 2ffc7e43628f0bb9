// The calls that make memory symmetric in a group: rendezvous, and the registration of pools.

#include <functional>
#include <memory>
#include <utility>

#include <symmem/group.hpp>

#include "api/group/group_state.hpp"
#include "support/errors.hpp"

namespace symmem {
namespace {

using detail::GroupState;
using detail::PoolState;
using detail::Registrar;
using detail::Step;

void sync(GroupState& state, std::string_view action, PoolState& pool, std::size_t reserved_bytes,
          const Options& options) {
  Registrar::Draft draft;
  state.set_up(
      action, options,
      [&](Step& step) {
        const Registrar::Member member = state.registrar->identify(step, pool);
        if (detail::Registry* registry = state.mapper->registry()) registry->collect(step);
        pool.reserve(reserved_bytes);
        draft = state.registrar->prepare_sync(step, member);
      },
      [&] { state.registrar->commit(std::move(draft)); });
}

}  // namespace

detail::WindowBase Group::rendezvous_bytes(const detail::Bytes& bytes,
                                           const Options& options) const {
  GroupState& state = *state_;
  if (!state.supervisor->is_calm()) state.supervisor->check("rendezvous");
  std::shared_ptr<const detail::SharedBlock> block;
  if (bytes.allocation) block = state.blocks->find(*bytes.allocation, bytes.size);
  if (block) return {state_, std::move(block), bytes};

  Registrar::Draft segments;
  detail::BlockCache::Draft draft;
  state.set_up(
      "rendezvous", options,
      [&](Step& step) {
        if (!bytes.allocation) detail::reject("the buffer was never allocated; use allocate()");
        state.check_belongs(*bytes.allocation->pool);
        segments = state.registrar->prepare_sync_of_all(step);
        draft = state.blocks->exchange(step, *bytes.allocation, bytes.size);
      },
      [&] {
        state.registrar->commit(std::move(segments));
        block = state.blocks->commit(std::move(draft), *bytes.allocation, bytes.size);
        state.log.info("a buffer of ", bytes.allocation->size, " bytes is symmetric, at address ",
                       block->location, block->multicast != nullptr ? ", with multicast" : "");
      },
      state.hosts ? detail::concat(" of ", bytes.size, " bytes") : "");
  return {state_, std::move(block), bytes};
}

void Group::register_pool(const Pool& pool, Registration registration, NewSegments new_segments,
                          const Options& options) const {
  Registrar::Member member{pool.state_, registration, nullptr};
  if (new_segments == NewSegments::immediate) {
    // The pool calls this, so it is alive; the group may be gone.
    member.on_growth = std::make_shared<const std::function<void()>>(
        [weak = std::weak_ptr(state_), grown = pool.state_.get(), timeout = options.timeout] {
          if (const auto state = weak.lock()) {
            sync(*state, "sync_pool", *grown, 0, {.timeout = timeout});
          }
        });
  }
  Registrar::Draft draft;
  state_->set_up(
      "register_pool", options,
      [&](Step& step) {
        if (registration > Registration::local || new_segments > NewSegments::immediate) {
          detail::reject("the mode is not a Registration and a NewSegments");
        }
        state_->check_belongs(*pool.state_);
        draft = state_->registrar->prepare_admission(step, member);
      },
      [&] { state_->registrar->admit(std::move(member), std::move(draft)); });
}

void Group::deregister_pool(const Pool& pool, const Options& options) const {
  Registrar::Member member;
  state_->set_up(
      "deregister_pool", options,
      [&](Step& step) {
        member = state_->registrar->identify(step, *pool.state_);
        state_->wait_for_queued_calls();
      },
      [&] { state_->registrar->remove(member); });
  if (detail::Registry* registry = state_->mapper->registry()) {
    state_->set_up(
        "deregister_pool", options, [&](Step& step) { registry->collect(step); }, [] {});
  }
}

void Group::sync_pool(const Pool& pool, const Options& options) const {
  sync(*state_, "sync_pool", *pool.state_, 0, options);
}

void Group::reserve(const Pool& pool, std::size_t bytes, const Options& options) const {
  sync(*state_, "reserve", *pool.state_, bytes, options);
}

std::optional<Registration> Group::registration_of(const void* address) const {
  return state_->registrar->registration_of(address);
}

}  // namespace symmem
