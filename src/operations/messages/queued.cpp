// A request is three launches of one kernel. The first posts it, on the caller's stream, and waits
// for no peer. The second, on the lane's side stream, moves all messages until this request has
// ended, so that they move while the caller computes. The third does the same on the stream that
// waits: the side stream may still be at an earlier request, which need not end before this one.

#include "operations/messages/queued.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "group/requests/side_streams.hpp"
#include "operations/messages/protocol.hpp"

namespace symmem::detail {
namespace {

void launch_messages(CollectiveCall& call, std::uint64_t request, std::span<const Posting> postings,
                     bool waits) {
  MessageWork work{request, {}, static_cast<int>(postings.size()), waits};
  std::ranges::copy(postings, work.postings);
  // Closing the group cancels a request, and an invited sender could write even after that.
  for (Posting& posting : work.postings) {
    if (request != 0) posting.location = kOrdinaryMemory;
  }
  call.work.type = DataType::uint8;
  call.work.op = ReduceOp::sum;
  work.put_into(call.work);
  Plan plan = plan_messages(call);
  if (request != 0) plan.blocks = std::min(plan.blocks, call.geometry().most_request_blocks);
  call.launch_unsigned(plan);
}

class QueuedMessages final : public StreamRequest {
 public:
  QueuedMessages(GroupState& group, const Options& options, Operation operation)
      : StreamRequest(group, options),
        streams_(*group.side_streams),
        side_(streams_.side(options.lane, Scope::pair)),
        number_(++side_.started),
        operation_(operation) {}

  void start(CollectiveCall& call, Options& options, std::span<const Posting> postings) {
    QueuedWork& queued = *group_.executor->queued();
    const QueuedWork::Key order{call.work.lane, kMessageSequence};
    streams_.enqueue([&] { queued.follow(order, options.stream); });
    while (!postings.empty()) {
      const std::size_t count = std::min<std::size_t>(postings.size(), MessageWork::kMostPostings);
      launch_messages(call, number_, postings.first(count), false);
      postings = postings.subspan(count);
    }
    streams_.enqueue([&] {
      posted_ = streams_.mark(options.stream);
      queued.mark(order, options.stream, posted_);
      posted_->hold_back(side_.stream.get());
    });
    options.stream = side_.stream.get();
    launch_messages(call, number_, {}, true);
    options.stream = options_.stream;
    streams_.enqueue([&] { end = streams_.mark(side_.stream.get()); });
    if (capture_ == 0) return;
    const std::scoped_lock lock(streams_.mutex);
    if (std::exchange(side_.capture, capture_) != capture_) side_.unjoined = 0;
    ++side_.unjoined;
    side_.end = end;
  }

 private:
  bool has_ended() override {
    if (end->is_reached()) return true;
    if (!posted_->is_reached()) return false;
    const LaneLayout& layout = group_.executor->geometry().layout;
    const std::byte* words =
        (*group_.lanes)[options_.lane].own + layout.fifos +
        StripeLayout(group_.size, layout.fifo_depth, layout.fifo_half_bytes).ended(number_);
    std::array<std::uint64_t, kMostFifos> ended{};
    group_.runtime().copy_now(words, ended.data(), sizeof(ended));
    return std::ranges::count(ended, number_) == layout.fifo_count;
  }

  void hold_back(const Group& group, Stream stream, bool is_first_wait) override {
    const Runtime& runtime = group_.runtime();
    if (runtime.identify(stream) != origin_) streams_.enqueue([&] { posted_->hold_back(stream); });
    Options options = options_;
    options.stream = stream;
    CollectiveCall::run(group, operation_, options,
                        [&](CollectiveCall& call) { launch_messages(call, number_, {}, true); });
    if (capture_ == 0 || !is_first_wait) return;
    // A capture ends only once the side stream has come back, which waits for all its requests.
    const std::scoped_lock lock(streams_.mutex);
    if (--side_.unjoined == 0) streams_.enqueue([&] { side_.end->hold_back(stream); });
  }

  SideStreams& streams_;
  SideStreams::Side& side_;
  std::uint64_t number_;
  Operation operation_;
  const void* origin_ = group_.runtime().identify(options_.stream);
  SideStreams::SharedEvent posted_;
};

}  // namespace

Plan plan_messages(const CollectiveCall& call) {
  return {Algorithm::staged, &protocols::move_messages,
          blocks_for(call.geometry(), call.work.layout.fifo_count, call.options())};
}

void enqueue_messages(GroupState& group, CollectiveCall& call, std::span<const Posting> postings) {
  QueuedWork& queued = *group.executor->queued();
  SideStreams& streams = *group.side_streams;
  Stream stream = call.options().stream;
  const std::array<QueuedWork::Key, 2> orders{
      {{call.work.lane, 0}, {call.work.lane, kMessageSequence}}};
  streams.enqueue([&] {
    for (const QueuedWork::Key& order : orders) queued.follow(order, stream);
  });
  launch_messages(call, 0, postings, true);
  streams.enqueue([&] {
    const SideStreams::SharedEvent end = streams.mark(stream);
    for (const QueuedWork::Key& order : orders) queued.mark(order, stream, end);
  });
}

std::shared_ptr<RequestState> start_queued_messages(GroupState& group, CollectiveCall& call,
                                                    Options& options,
                                                    std::span<const Posting> postings) {
  const auto request = std::make_shared<QueuedMessages>(group, options, call.work.operation);
  request->start(call, options, postings);
  return request;
}

}  // namespace symmem::detail
