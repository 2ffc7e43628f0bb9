#include <algorithm>
#include <optional>
#include <span>
#include <vector>

#include <symmem/collectives.hpp>
#include <symmem/request.hpp>

#include "group/collective_call.hpp"
#include "group/requests/side_streams.hpp"
#include "operations/messages/messenger.hpp"
#include "operations/messages/queued.hpp"

namespace symmem {
namespace {

using namespace detail;

enum class Manner : bool { started, blocking };

Posting check_message(const CollectiveCall& call, const ConstArrayRef& array,
                      std::optional<int> peer, int tag, bool is_send) {
  if (peer) check_rank(*peer, call.ranks(), "rank");
  if (!peer && call.geometry().on_gpu) {
    reject("a GPU cannot receive from any rank; name the sender");
  }
  if (tag < 0) reject("the tag is ", tag, "; use 0 or more");
  const Operand operand = call.locate(array, is_send ? "input" : "output");
  return {operand.data, {operand.bytes, tag, 0, array.type}, peer.value_or(kAnyPeer), is_send, false};
}

/// Nothing else may use an output, except that a blocking call may receive in place.
void check_outputs(std::span<Posting> postings, bool is_blocking) {
  if (postings.size() < 2) return;
  if (is_blocking) {
    const Posting& send = postings[0];
    Posting& receive = postings[1];
    const std::size_t bytes = send.envelope.bytes;
    if (!overlap(send.data, bytes, receive.data, receive.envelope.bytes)) return;
    receive.is_in_place = send.data == receive.data && bytes == receive.envelope.bytes;
    if (!receive.is_in_place) reject_overlap("input", "output", true);
    return;
  }
  std::vector<Posting> sorted(postings.begin(), postings.end());
  std::erase_if(sorted, [](const Posting& posting) { return posting.envelope.bytes == 0; });
  std::ranges::sort(sorted, std::less{}, &Posting::data);
  const std::byte* inputs_end = nullptr;
  const std::byte* outputs_end = nullptr;
  for (const Posting& posting : sorted) {
    if (std::less{}(posting.data, outputs_end) ||
        (!posting.is_send && std::less{}(posting.data, inputs_end))) {
      reject("an output overlaps another message of the batch; give each memory of its own");
    }
    const std::byte*& end = posting.is_send ? inputs_end : outputs_end;
    end = std::max<const std::byte*>(end, posting.data + posting.envelope.bytes, std::less{});
  }
}

/// The host can move a message once the stream has come to it. It cannot keep step with a kernel, so
/// a receive in place gets its send out of the way, into a copy that the lane keeps.
void stage_for_host(GroupState& group, const Options& options, std::span<Posting> postings) {
  group.runtime().synchronize(options.stream);
  if (!std::exchange(postings.back().is_in_place, false)) return;
  Posting& send = postings.front();
  const std::shared_ptr<Segment> copy = group.allocator->allocate(
      round_up(send.envelope.bytes, group.allocator->granularity()));
  group.runtime().copy_now(send.data, copy->data(), send.envelope.bytes);
  send.data = copy->data();
}

/// Kernels move the messages within the host, and the host the rest. Null if a blocking call has
/// nothing left to wait for.
std::shared_ptr<RequestState> post_on_gpu(GroupState& group, CollectiveCall& call, Options& options,
                                          std::vector<Posting>& postings, bool is_blocking) {
  const auto is_near = [&](const Posting& posting) { return group.topology.is_near(posting.peer); };
  const auto receive = std::ranges::find(postings, false, &Posting::is_send);
  const auto source = receive != postings.end() ? std::optional(receive->peer) : std::nullopt;

  std::shared_ptr<RequestState> far;
  if (!std::ranges::all_of(postings, is_near)) {
    group.side_streams->enqueue([&] { stage_for_host(group, options, postings); });
    const auto far_postings = std::ranges::stable_partition(postings, is_near);
    far = Messenger::of(group, options.lane)
              .post(call.work.operation, far_postings, options, is_blocking);
    postings.erase(far_postings.begin(), far_postings.end());
    if (postings.empty()) return far;
  }
  for (Posting& posting : postings) posting.peer = group.topology.place_of(posting.peer);
  if (is_blocking) {
    enqueue_messages(group, call, postings);
    return far;
  }
  const auto request = start_queued_messages(group, call, options, postings, std::move(far));
  request->source = source;
  return request;
}

std::shared_ptr<RequestState> post(const Group& group, Operation operation,
                                   std::span<const Send> sends, std::span<const Receive> receives,
                                   Options options, Manner manner) {
  return CollectiveCall::run(group, operation, options, [&](CollectiveCall& call) {
    GroupState& state = GroupAccess::state(group);
    const bool is_blocking = manner == Manner::blocking;
    std::vector<Posting> postings;
    postings.reserve(sends.size() + receives.size());
    for (const Send& send : sends) {
      postings.push_back(check_message(call, send.input, send.to, send.tag, true));
    }
    for (const Receive& receive : receives) {
      postings.push_back(check_message(call, receive.output, receive.from, receive.tag, false));
    }
    check_outputs(postings, is_blocking);
    const auto is_far = [&](const Posting& posting) { return !state.topology.is_near(posting.peer); };
    if (call.geometry().on_gpu && std::ranges::any_of(postings, is_far)) call.refuse_capture();

    if (!postings.empty()) {
      call.note_messages(postings.back().peer, postings.back().envelope.bytes, plan_messages(call));
    }
    if (!call.geometry().on_gpu || postings.empty()) {
      return Messenger::of(state, options.lane).post(operation, postings, options, is_blocking);
    }
    return post_on_gpu(state, call, options, postings, is_blocking);
  });
}

void post_and_wait(const Group& group, Operation operation, std::span<const Send> sends,
                   std::span<const Receive> receives, const Options& options) {
  const std::shared_ptr<RequestState> request =
      post(group, operation, sends, receives, options, Manner::blocking);
  if (!request) return;
  if (!request->is_done()) request->block(std::nullopt);
  if (!request->error()) return;
  GroupAccess::state(group).supervisor->check(name_of(operation));
  std::rethrow_exception(request->error());
}

}  // namespace

void send(const Group& group, ConstDataRef input, int to, const Options& options) {
  const Send message{input, to};
  post_and_wait(group, Operation::send, {&message, 1}, {}, options);
}

void receive(const Group& group, DataRef output, int from, const Options& options) {
  const Receive message{output, from};
  post_and_wait(group, Operation::receive, {}, {&message, 1}, options);
}

void send_receive(const Group& group, ConstDataRef input, int to, DataRef output, int from,
                  const Options& options) {
  const Send sent{input, to};
  const Receive received{output, from};
  post_and_wait(group, Operation::send_receive, {&sent, 1}, {&received, 1}, options);
}

Request start_send(const Group& group, const Send& message, const Options& options) {
  return {group, post(group, Operation::send, {&message, 1}, {}, options, Manner::started)};
}

Request start_receive(const Group& group, const Receive& message, const Options& options) {
  return {group, post(group, Operation::receive, {}, {&message, 1}, options, Manner::started)};
}

Request start_batch(const Group& group, std::span<const Send> sends,
                    std::span<const Receive> receives, const Options& options) {
  return {group, post(group, Operation::send_receive, sends, receives, options, Manner::started)};
}

}  // namespace symmem
