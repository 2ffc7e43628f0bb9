#include "operations/messages/engine_links.hpp"

#include <algorithm>
#include <limits>
#include <string>
#include <utility>

#include "group/group_state.hpp"
#include "support/errors.hpp"
#include "support/rounding.hpp"

namespace symmem::detail {

/// One direction of a link.
struct EngineLinks::Way {
  enum class Stage : std::uint8_t { idle, header, payload, arrived };

  struct Header {
    Frame::Header frame;
    std::uint64_t released;
  };
  static constexpr std::size_t kPayloadAt = 256;

  [[nodiscard]] bool is_due() const {
    return failure.empty() && (stage == Stage::header || stage == Stage::payload);
  }

  [[nodiscard]] Transfer next_transfer() const {
    if (stage == Stage::header) return {direction, address, buffer.get(), sizeof(Header), tag};
    return {direction, address, buffer.get() + kPayloadAt, header.frame.bytes, tag};
  }

  void end_transfer(const Runtime& runtime) {
    const bool receives = direction == Direction::receive;
    if (receives && stage == Stage::header) runtime.copy_now(buffer.get(), &header, sizeof(header));
    const bool has_payload = stage == Stage::header && header.frame.bytes != 0;
    stage = has_payload ? Stage::payload : receives ? Stage::arrived : Stage::idle;
  }

  Direction direction;
  int address;
  int tag;
  std::shared_ptr<std::byte> buffer;
  Stage stage = Stage::idle;
  Header header = {};
  std::string failure = {};
};

class EngineLinks::FarLink final : public Link {
 public:
  FarLink(EngineLinks& links, int peer)
      : Link(limits_of(*links.group_.hosts)),
        group_(links.group_),
        peer_(peer),
        in_(links.add_way(Direction::receive, peer)),
        out_(links.add_way(Direction::send, peer)) {}

  std::optional<std::size_t> push(const Frame::Header& header, const std::byte* data,
                                  std::size_t bytes) override {
    if (!is_flushed()) return std::nullopt;
    out_->header.frame = header;
    out_->header.frame.bytes =
        static_cast<std::uint32_t>(std::min(bytes, group_.hosts->area_bytes));
    group_.runtime().copy_now(data, out_->buffer.get() + Way::kPayloadAt, out_->header.frame.bytes);
    out_->header.released = to_release_;
    group_.runtime().copy_now(&out_->header, out_->buffer.get(), sizeof(Way::Header));
    out_->stage = Way::Stage::header;
    return out_->header.frame.bytes;
  }
  [[nodiscard]] bool takes_at_once(std::size_t) const override { return false; }
  [[nodiscard]] bool is_flushed() const override { return out_->stage == Way::Stage::idle; }

  const Frame::Header* peek() override {
    if (in_->stage == Way::Stage::idle) in_->stage = Way::Stage::header;
    return in_->stage == Way::Stage::arrived ? &in_->header.frame : nullptr;
  }
  void pop(std::byte* payload) override {
    group_.runtime().copy_now(in_->buffer.get() + Way::kPayloadAt, payload,
                              in_->header.frame.bytes);
    in_->stage = Way::Stage::idle;
  }

  [[nodiscard]] std::uint64_t released() const override { return in_->header.released; }
  void set_released(std::uint64_t total) override { to_release_ = total; }

  [[nodiscard]] bool is_lost() const override {
    return !in_->failure.empty() || (!out_->failure.empty() && !in_->is_due());
  }
  [[nodiscard]] Error why_lost() const override {
    const Topology& topology = group_.topology;
    return {
        ErrorCode::peer_lost,
        concat("the connection to rank ", peer_, " on ", topology.describe(topology.hosts()[peer_]),
               " is lost; ", group_.hosts->engine_name,
               " says: ", (in_->failure.empty() ? out_ : in_)->failure),
        peer_};
  }

 private:
  /// Without tags, a rank that listened for an answer would hold up its other peers. So nothing is
  /// offered there.
  static Limits limits_of(const Hosts& hosts) {
    constexpr std::size_t kUnlimited = std::numeric_limits<std::size_t>::max();
    return hosts.stream_engine == nullptr ? Limits{64 * kKiB, kMiB}
                                          : Limits{kUnlimited, kUnlimited};
  }

  GroupState& group_;
  int peer_;
  std::shared_ptr<Way> in_;
  std::shared_ptr<Way> out_;
  std::uint64_t to_release_ = 0;
};

EngineLinks::EngineLinks(GroupState& group, int lane)
    : group_(group), lane_(lane), engine_(group.hosts->engine) {}

std::unique_ptr<Link> EngineLinks::connect(int peer) {
  return std::make_unique<FarLink>(*this, peer);
}

std::shared_ptr<EngineLinks::Way> EngineLinks::add_way(Direction direction, int peer) {
  const Hosts& hosts = *group_.hosts;
  const int sender = direction == Direction::send ? group_.world_rank : peer;
  const int receiver = direction == Direction::send ? peer : group_.world_rank;
  const int tag = hosts.addresses[receiver].first_tag + lane_ * kQueuesPerLane +
                  static_cast<int>(detail::Queue::tagged_up);
  const int queue =
      hosts.stream_engine == nullptr ? engine_->reserve_tags(1) : tag + (sender < receiver ? 0 : 1);
  return queues_[queue].ways.emplace_back(
      std::make_shared<Way>(Way{direction, hosts.addresses[peer].peer, tag,
                                group_.runtime().allocate(Way::kPayloadAt + hosts.area_bytes)}));
}

bool EngineLinks::advance() {
  bool has_moved = false;
  for (auto& [number, queue] : queues_) {
    if (queue.batch) {
      const BatchState state = queue.batch->poll();
      if (state.finished < queue.running.size() && state.failure.empty()) continue;
      queue.batch.reset();
      for (std::size_t index = 0; const std::shared_ptr<Way>& way : queue.running) {
        if (index++ < state.finished) {
          way->end_transfer(group_.runtime());
        } else {
          way->failure = state.failure;
        }
      }
      queue.running.clear();
      has_moved = true;
    }
    std::vector<Transfer> transfers;
    for (const std::shared_ptr<Way>& way : queue.ways) {
      if (!way->is_due()) continue;
      transfers.push_back(way->next_transfer());
      queue.running.push_back(way);
    }
    if (transfers.empty()) continue;
    queue.batch =
        engine_->start(number, transfers, std::make_shared<decltype(queue.running)>(queue.running));
    has_moved = true;
  }
  return has_moved;
}

}  // namespace symmem::detail
