#include "exec/cpu/simd/kernels.hpp"
#include "group/group_state.hpp"
#include "operations/messages/link.hpp"
#include "operations/messages/ring.hpp"

namespace symmem::detail {
namespace {

struct RingMachine : device::ThisBlock {
  void copy(const std::byte* from, std::byte* to, std::size_t bytes, Reuse) const {
    if (bytes != 0) copy_function(from, to, bytes, simd::Stores::cached);
  }

  simd::CopyFunction copy_function = simd::select_level().copy;
};

/// A send that fits the ring ends without its receiver. The credit is enough for it to do so
/// whenever the ring has been emptied of those before it.
Link::Limits limits_of_ring(const LaneLayout& layout) {
  const std::size_t capacity = 2 * std::size_t{layout.fifo_half_bytes};
  return {capacity, 4 * capacity};
}

class RingLink final : public Link {
 public:
  RingLink(GroupState& group, int lane, int place)
      : Link(limits_of_ring(group.executor->geometry().layout)),
        group_(group),
        place_(place),
        ring_(machine_, group.executor->geometry().layout, (*group.lanes)[lane].peers, group.rank,
              place) {}

  std::optional<std::size_t> push(const Frame::Header& header, const std::byte* data,
                                  std::size_t bytes) override {
    const std::size_t taken = ring_.push(header, data, bytes);
    return taken == Ring<RingMachine>::kNoRoom ? std::nullopt : std::optional(taken);
  }
  [[nodiscard]] bool takes_at_once(std::size_t bytes) const override {
    return bytes <= ring_.next_piece();
  }
  [[nodiscard]] bool is_flushed() const override { return true; }
  const Frame::Header* peek() override { return ring_.peek(); }
  void pop(std::byte* payload) override { ring_.pop(payload); }

  [[nodiscard]] std::uint64_t released() const override { return ring_.released(); }
  void set_released(std::uint64_t total) override { ring_.set_released(total); }

  [[nodiscard]] bool is_lost() const override { return group_.team->is_gone(place_); }
  [[nodiscard]] Error why_lost() const override { return group_.why_gone(place_); }

 private:
  GroupState& group_;
  int place_;
  RingMachine machine_;
  Ring<RingMachine> ring_;
};

}  // namespace

std::unique_ptr<Link> make_ring_link(GroupState& group, int lane, int peer) {
  return std::make_unique<RingLink>(group, lane, group.topology.place_of(peer));
}

}  // namespace symmem::detail
