#include "group/requests/side_streams.hpp"

#include <algorithm>
#include <utility>

#include "bootstrap/polling.hpp"
#include "group/failure/diagnosis.hpp"
#include "group/group_state.hpp"
#include "support/errors.hpp"

namespace symmem::detail {

class SideStreams::Collective final : public StreamRequest {
 public:
  Collective(GroupState& group, const Options& options, Side& side)
      : StreamRequest(group, options), side_(side), number_(++side.started) {}

  void rejoin_capture() const {
    if (capture_ != 0) end->hold_back(options_.stream);
  }

 private:
  void hold_back(const Group&, Stream stream, bool) override {
    SideStreams& streams = *group_.side_streams;
    streams.enqueue([&] {
      end->hold_back(stream);
      // From now on the caller counts on it, so close() must let it run.
      const std::scoped_lock lock(streams.mutex);
      if (capture_ != 0 || number_ <= side_.awaited) return;
      side_.awaited = number_;
      group_.executor->queued()->mark({&side_, 0}, stream, end);
    });
  }

  Side& side_;
  std::uint64_t number_;
};

SideStreams::SideStreams(GroupState& group)
    : group_(group), progress_(*group.progress), sides_(group.options.lanes) {}

std::shared_ptr<RequestState> SideStreams::start(const CallBody& body, const Options& options) {
  Side& own = side(options.lane, Scope::collective);
  const auto request = std::make_shared<Collective>(group_, options, own);
  Options aside = options;
  aside.stream = own.stream.get();
  enqueue([&] { mark(options.stream)->hold_back(aside.stream); });
  const auto mark_end = [&] { enqueue([&] { request->end = mark(aside.stream); }); };
  // Nobody can wait for it, and a capture cannot end while a stream has not come back.
  const auto abandon = [&] {
    mark_end();
    enqueue([&] { request->rejoin_capture(); });
  };
  try {
    body(aside);
  } catch (const Error&) {
    abandon();
    throw;
  } catch (...) {
    group_.count_rejection(Scope::collective, aside);
    abandon();
    throw;
  }
  mark_end();
  return request;
}

SideStreams::Side& SideStreams::side(int lane, Scope scope) {
  const std::scoped_lock lock(mutex);
  Side& found = sides_[lane][scope == Scope::pair ? 1 : 0];
  if (found.stream) return found;
  enqueue([&] { found.stream = group_.runtime().make_urgent_stream(); });
  group_.executor->queued()->add_background(found.stream.get());
  return found;
}

SideStreams::SharedEvent SideStreams::mark(Stream stream) {
  std::unique_ptr<Event> event;
  {
    const std::scoped_lock lock(spares_->mutex);
    if (!spares_->events.empty()) {
      event = std::move(spares_->events.back());
      spares_->events.pop_back();
    }
  }
  if (!event) event = group_.runtime().make_event(Runtime::Timing::off);
  event->record(stream);
  return {event.release(), [spares = spares_](Event* old) {
            std::unique_ptr<Event> owned(old);
            // A fork may have caught the lock held.
            const std::unique_lock lock(spares->mutex, std::try_to_lock);
            if (lock) spares->events.push_back(std::move(owned));
          }};
}

void SideStreams::enqueue(const std::function<void()>& calls) const {
  try {
    calls();
  } catch (const Error& error) {
    const int rank = group_.world_rank;
    progress_.give_up({error.code(),
                       concat("rank ", rank, " could not enqueue a request: ", error.what()),
                       rank});
    group_.supervisor->check("");
  }
}

void SideStreams::watch(std::shared_ptr<RequestState> request) {
  const std::scoped_lock lock(mutex);
  watched_.push_back(std::move(request));
}

Pace SideStreams::advance() {
  std::unique_lock lock(mutex);
  const auto requests = watched_;
  lock.unlock();
  for (const std::shared_ptr<RequestState>& request : requests) request->poll();
  lock.lock();
  std::erase_if(watched_, [](const auto& request) { return request->is_done(); });
  return watched_.empty() ? Pace::idle : Pace::stalled;
}

void SideStreams::stop(const Error& cause) {
  std::unique_lock lock(mutex);
  // While they are watched the progress thread stays, and so runs their callbacks.
  const auto requests = watched_;
  lock.unlock();
  for (const std::shared_ptr<RequestState>& request : requests) {
    progress_.finish(*request, std::make_exception_ptr(cause));
  }
  lock.lock();
  watched_.clear();
}

StreamRequest::StreamRequest(GroupState& group, const Options& options)
    : group_(group), options_(options), capture_(group.runtime().capture_of(options.stream)) {}

void StreamRequest::check_not_captured() const {
  if (capture_ == 0) return;
  reject("the request was captured in a graph, which alone runs it; call wait() in the capture");
}

void StreamRequest::poll() {
  check_not_captured();
  Progress& progress = *group_.progress;
  try {
    if (!has_ended()) return;
    // A kernel also ends when it gives up.
    group_.supervisor->check("");
    progress.finish(*this);
  } catch (const Error& error) {
    progress.give_up(error);
    progress.finish(*this, std::make_exception_ptr(progress.ending().value_or(error)));
  }
}

void StreamRequest::block(std::optional<Duration> timeout) {
  check_not_captured();
  const auto is_over = [&] {
    poll();
    return is_done();
  };
  try {
    if (poll_until(timeout.value_or(Duration::max()), is_over)) return;
  } catch (const Error&) {
    group_.progress->note_interruption();
    group_.supervisor->check("wait");
  }
  throw still_pending(group_, timeout.value_or(Duration::max()));
}

void StreamRequest::wait(const Group& group, std::optional<Stream> stream) {
  Stream waiting = stream.value_or(options_.stream);
  if (group_.supervisor->is_closed() || group_.supervisor->is_suspended()) return poll();
  if (!group_.supervisor->is_healthy()) group_.supervisor->check("wait");
  if (group_.runtime().capture_of(waiting) == capture_) {
    return hold_back(group, waiting, !has_been_waited_for_.exchange(true));
  }
  if (capture_ != 0 && has_been_waited_for_) return;
  poll();
  if (is_done()) return;
  reject("wait: a graph cannot wait for a request from outside it; wait before the capture begins");
}

void StreamRequest::watch(const Group& group, std::function<void()> callback) {
  check_not_captured();
  if (group_.supervisor->is_closed()) poll();
  group_.side_streams->watch(shared_from_this());
  // Queued work outlives a group that is dropped, and the callback must not come before its end.
  group_.progress->add_callback(*this, [group, callback = std::move(callback)] { callback(); });
  group_.progress->hurry();
}

}  // namespace symmem::detail
