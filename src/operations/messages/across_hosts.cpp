// A message between GPUs on different hosts is a letter of one size, with its envelope and a small
// payload, and then its pieces. They go from the sender's memory to the receiver's scratch.

#include "operations/messages/across_hosts.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include "group/hosts/hosts_call.hpp"
#include "group/requests/side_streams.hpp"
#include "operations/messages/protocol.hpp"
#include "support/rounding.hpp"

namespace symmem::detail {
namespace {

/// Enqueues the messages of one queue. All ranks take their transfers in one order, by a message's
/// number between its two ranks, then by piece, then by those ranks; so none wait in a circle.
void enqueue_queue(GroupState& group, const CollectiveCall& call, std::span<const Posting> postings,
                   Queue queue, Stream stream) {
  Options options = call.options();
  options.stream = stream;
  HostsCall steps(group, options, call.work);
  const int rank = group.world_rank;
  std::byte* letters = steps.area(rank, Area::messages, queue == Queue::up ? 0 : 1);
  const std::size_t piece_bytes = steps.hosts().area_bytes / (EnvelopeWork::kMost + 1);

  std::map<std::pair<int, std::size_t>, std::map<std::pair<int, int>, const Posting*>> waves;
  for (std::map<int, int> numbers; const Posting& message : postings) {
    const std::size_t bytes = message.envelope.bytes;
    const std::size_t pieces =
        bytes <= EnvelopeWork::kPayloadBytes ? 0 : divide_up(bytes, piece_bytes);
    const int number = numbers[message.peer]++;
    const auto ends =
        message.is_send ? std::pair(rank, message.peer) : std::pair(message.peer, rank);
    for (std::size_t piece = 0; piece <= pieces; ++piece) waves[{number, piece}][ends] = &message;
  }
  for (const auto& [key, wave] : waves) {
    const std::size_t piece = key.second;
    for (auto next = wave.begin(); next != wave.end();) {
      EnvelopeWork envelopes{};
      std::vector<Transfer> transfers;
      std::vector<std::pair<Transfer, std::byte*>> arrivals;
      for (; next != wave.end() && envelopes.count < EnvelopeWork::kMost; ++next) {
        const Posting& message = *next->second;
        const int slot = envelopes.count++;
        Transfer& transfer = transfers.emplace_back(
            Transfer{message.is_send ? Direction::send : Direction::receive, message.peer,
                     letters + slot * EnvelopeWork::kLetterBytes, EnvelopeWork::kLetterBytes});
        envelopes.postings[slot] = message;
        envelopes.postings[slot].peer = group.topology.place_of(message.peer);
        envelopes.hosts[slot] = group.topology.hosts()[message.peer];
        if (piece == 0) continue;
        std::byte* own = message.data + (piece - 1) * piece_bytes;
        transfer.bytes =
            Piece((piece - 1) * piece_bytes, piece_bytes, message.envelope.bytes).bytes;
        transfer.data = message.is_send ? own : letters + (slot + 1) * piece_bytes;
        if (!message.is_send) arrivals.emplace_back(transfer, own);
      }
      const auto pass_envelopes = [&](bool are_sent) {
        const std::span all(envelopes.postings, envelopes.count);
        if (piece != 0 || std::ranges::count(all, are_sent, &Posting::is_send) == 0) return;
        envelopes.are_sent = are_sent;
        Call work{};
        work.output = letters;
        work.bytes = 1;
        work.set(envelopes);
        steps.launch(protocols::pass_envelopes, work, {}, {});
      };
      pass_envelopes(true);
      steps.enqueue(queue, std::move(transfers), stream);
      pass_envelopes(false);
      for (const auto& [transfer, to] : arrivals) steps.copy(transfer.data, to, transfer.bytes);
      steps.flush();
    }
  }
}

class FarMessages final : public StreamRequest {
 public:
  using StreamRequest::StreamRequest;

  std::vector<SideStreams::SharedEvent> ends;
  std::vector<std::shared_ptr<RequestState>> parts;

 private:
  bool has_ended() override {
    for (const auto& part : parts) {
      if (!part->is_done()) part->poll();
      if (!part->is_done()) return false;
      if (part->error()) std::rethrow_exception(part->error());
    }
    return std::ranges::all_of(ends, &Event::is_reached);
  }

  void hold_back(const Group& group, Stream stream, bool) override {
    for (const auto& part : parts) {
      if (!part->is_done()) part->wait(group, stream);
      if (part->is_done() && part->error()) std::rethrow_exception(part->error());
    }
    group_.side_streams->enqueue([&] {
      for (const auto& event : ends) event->hold_back(stream);
      // From now on the caller counts on it, so close() must let it run.
      group_.executor->queued()->mark(stream);
    });
  }
};

}  // namespace

std::shared_ptr<RequestState> start_far_messages(GroupState& group, const CollectiveCall& call,
                                                 std::span<const Posting> postings,
                                                 std::vector<std::shared_ptr<RequestState>> parts) {
  const Options& options = call.options();
  const auto request = std::make_shared<FarMessages>(group, options);
  const Hosts& hosts = *group.hosts;
  for (const Queue queue : {Queue::up, Queue::down}) {
    std::vector<Posting> own;
    for (Posting message : postings) {
      message.envelope.rejected =
          static_cast<std::uint16_t>(hosts.lanes[options.lane].messages_rejected);
      const bool goes_up = message.is_send == (message.peer > group.world_rank);
      if (goes_up == (queue == Queue::up)) own.push_back(message);
    }
    if (own.empty()) continue;
    Stream stream = hosts.stream_engine->stream_of(hosts.queue_of(options.lane, queue));
    group.executor->queued()->add_background(stream);
    group.side_streams->enqueue([&] {
      group.side_streams->mark(options.stream)->hold_back(stream);
      enqueue_queue(group, call, own, queue, stream);
      request->ends.push_back(group.side_streams->mark(stream));
    });
  }
  request->parts = std::move(parts);
  return request;
}

}  // namespace symmem::detail
