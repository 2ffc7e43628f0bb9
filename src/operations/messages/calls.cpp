#include <algorithm>
#include <array>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <symmem/collectives.hpp>
#include <symmem/request.hpp>

#include "group/collective_call.hpp"
#include "group/requests/side_streams.hpp"
#include "operations/messages/across_hosts.hpp"
#include "operations/messages/messenger.hpp"
#include "operations/messages/queued.hpp"

namespace symmem {
namespace {

using namespace detail;

Posting check_message(const CollectiveCall& call, const ConstArrayRef& array,
                      std::optional<int> peer, int tag, bool is_send) {
  if (peer) check_rank(*peer, call.ranks(), "rank");
  if (!peer && call.geometry().on_gpu) {
    reject("a GPU cannot receive from any rank; name the sender");
  }
  if (tag < 0) reject("the tag is ", tag, "; use 0 or more");
  const Operand operand = call.locate(array, is_send ? "input" : "output");
  return {
      operand.data,    {operand.bytes, tag, 0, array.type}, peer.value_or(kAnyPeer), is_send, false,
      operand.location};
}

/// The sends come first.
void check_messages(const CollectiveCall& call, std::span<const Send> sends,
                    std::span<const Receive> receives, std::span<Posting> postings) {
  auto next = postings.begin();
  for (const Send& send : sends) *next++ = check_message(call, send.input, send.to, send.tag, true);
  for (const Receive& receive : receives) {
    *next++ = check_message(call, receive.output, receive.from, receive.tag, false);
  }
}

void check_same_or_apart(const Posting& send, Posting& receive) {
  const std::size_t bytes = send.envelope.bytes;
  if (!overlap(send.data, bytes, receive.data, receive.envelope.bytes)) return;
  receive.is_in_place = send.data == receive.data && bytes == receive.envelope.bytes;
  if (!receive.is_in_place) reject_overlap("input", "output", true);
}

void check_outputs_apart(std::span<const Posting> postings) {
  if (postings.size() < 2) return;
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

/// After this the call is not rejected.
void accept(CollectiveCall& call, std::span<const Posting> postings) {
  const auto is_matched_by_host = [&](const Posting& posting) {
    return posting.envelope.tag != 0 && !call.group().topology.is_near(posting.peer);
  };
  if (call.geometry().on_gpu && std::ranges::any_of(postings, is_matched_by_host)) {
    call.refuse_capture("a message with a tag", "give it tag 0");
  }
  if (postings.empty()) return;
  call.note_messages(postings.back().peer, postings.back().envelope.bytes, plan_messages(call));
}

/// Moves those that do not `stay` to the end, in their order, and gives them.
std::span<Posting> move_to_end(std::span<Posting> postings, auto stay) {
  return {std::stable_partition(postings.begin(), postings.end(), stay), postings.end()};
}

/// Takes out a GPU's messages that cross hosts, and leaves the rest, with places for ranks.
std::span<Posting> take_far_part(const GroupState& group, std::span<Posting>& postings) {
  if (!group.hosts) return {};
  const std::span<Posting> far = move_to_end(
      postings, [&](const Posting& posting) { return group.topology.is_near(posting.peer); });
  postings = postings.first(postings.size() - far.size());
  for (Posting& posting : postings) posting.peer = group.topology.place_of(posting.peer);
  return far;
}

/// The engine cannot keep step with a kernel. So a receive in place that crosses hosts gets its
/// send out of the way first, into the buffer returned.
Buffer<std::byte> save_input(const Group& group, const CollectiveCall& call, Posting& send,
                             Posting& receive) {
  GroupState& state = GroupAccess::state(group);
  const Topology& topology = state.topology;
  if (!receive.is_in_place || (topology.is_near(send.peer) && topology.is_near(receive.peer))) {
    return {};
  }
  const Options& options = call.options();
  const bool is_captured = state.runtime().capture_of(options.stream) != 0;
  Buffer<std::byte> saved;
  state.side_streams->enqueue([&] {
    saved = group.allocate<std::byte>(send.envelope.bytes, options.stream);
    call.copy(send.data, saved.data(), send.envelope.bytes);
  });
  if (is_captured) state.hosts->lanes[options.lane].captured.push_back(saved);
  send.data = saved.data();
  receive.is_in_place = false;
  return saved;
}

Request start_messages(const Group& group, Operation operation, std::span<const Send> sends,
                       std::span<const Receive> receives, Options options) {
  GroupState& state = GroupAccess::state(group);
  const auto post = [&](CollectiveCall& call) -> std::shared_ptr<RequestState> {
    std::vector<Posting> all(sends.size() + receives.size());
    std::span<Posting> postings = all;
    check_messages(call, sends, receives, postings);
    check_outputs_apart(postings);
    accept(call, postings);
    if (!call.geometry().on_gpu || postings.empty()) {
      return Messenger::of(state, options.lane).post(operation, postings, options, false);
    }
    const std::span<Posting> far = take_far_part(state, postings);
    const std::span<Posting> tagged =
        move_to_end(far, [](const Posting& posting) { return posting.envelope.tag == 0; });
    std::vector<std::shared_ptr<RequestState>> parts;
    if (!tagged.empty()) {
      // NCCL has no tags, so the host matches these, once the stream has come to them.
      state.side_streams->enqueue([&] { state.runtime().synchronize(options.stream); });
      parts.push_back(Messenger::of(state, options.lane).post(operation, tagged, options, false));
    }
    if (!postings.empty()) parts.push_back(start_queued_messages(state, call, options, postings));
    const std::span<Posting> untagged = far.first(far.size() - tagged.size());
    const std::shared_ptr<RequestState> request =
        untagged.empty() && parts.size() == 1 ? parts.front()
                                              : start_far_messages(state, call, untagged, parts);
    if (!receives.empty()) request->source = receives.front().from;
    return request;
  };
  return {group, CollectiveCall::run(group, operation, options, post)};
}

/// At most one of each.
void pass_messages(const Group& group, Operation operation, std::span<const Send> sends,
                   std::span<const Receive> receives, const Options& options) {
  GroupState& state = GroupAccess::state(group);
  std::array<Posting, 2> both{};
  std::span postings(both.data(), sends.size() + receives.size());
  Messenger* messenger = nullptr;
  Buffer<std::byte> saved;
  CollectiveCall::run(group, operation, options, [&](CollectiveCall& call) {
    check_messages(call, sends, receives, postings);
    if (postings.size() == 2) check_same_or_apart(both[0], both[1]);
    accept(call, postings);
    if (!call.geometry().on_gpu) {
      messenger = &Messenger::of(state, options.lane);
      return;
    }
    saved = save_input(group, call, both[0], both[1]);
    const std::span<Posting> far = take_far_part(state, postings);
    const auto beside = far.empty() ? nullptr : start_far_messages(state, call, far, {});
    if (!postings.empty()) enqueue_messages(state, call, postings);
    if (beside) beside->wait(group, std::nullopt);
  });
  // The lane is free again, for other threads' messages.
  if (messenger == nullptr) return;
  postings = messenger->try_at_once(postings);
  if (postings.empty()) return;
  const std::shared_ptr<RequestState> request = messenger->post(operation, postings, options, true);
  if (!request->is_done()) request->block(std::nullopt);
  if (!request->error()) return;
  state.supervisor->check(name_of(operation));
  std::rethrow_exception(request->error());
}

}  // namespace

void send(const Group& group, ConstDataRef input, int to, const Options& options) {
  const Send message{input, to};
  pass_messages(group, Operation::send, {&message, 1}, {}, options);
}

void receive(const Group& group, DataRef output, int from, const Options& options) {
  const Receive message{output, from};
  pass_messages(group, Operation::receive, {}, {&message, 1}, options);
}

void send_receive(const Group& group, ConstDataRef input, int to, DataRef output, int from,
                  const Options& options) {
  const Send sent{input, to};
  const Receive received{output, from};
  pass_messages(group, Operation::send_receive, {&sent, 1}, {&received, 1}, options);
}

Request start_send(const Group& group, const Send& message, const Options& options) {
  return start_messages(group, Operation::send, {&message, 1}, {}, options);
}

Request start_receive(const Group& group, const Receive& message, const Options& options) {
  return start_messages(group, Operation::receive, {}, {&message, 1}, options);
}

Request start_batch(const Group& group, std::span<const Send> sends,
                    std::span<const Receive> receives, const Options& options) {
  return start_messages(group, Operation::send_receive, sends, receives, options);
}

}  // namespace symmem
