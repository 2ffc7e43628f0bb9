#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include <symmem/device/watch.hpp>

#include "backend/backend.hpp"
#include "exec/executor.hpp"
#include "group/failure/flight_record.hpp"
#include "memory/address_map.hpp"
#include "protocol/call.hpp"
#include "protocol/lane.hpp"

namespace symmem::detail {

class Activity;
class StartedCalls;

/// The host's side of a lane.
struct alignas(kLinePair) Lane {
  /// Set while a thread is in a call. That thread alone uses the cache and notes collectives.
  std::atomic<bool> is_busy = false;
  /// How many started collectives have yet to end.
  std::atomic<std::size_t> unfinished = 0;
  /// Null on a GPU.
  StartedCalls* started = nullptr;
  /// What carries the messages that the host moves, from the first on.
  Activity* messenger = nullptr;
  FlightRecord* record = nullptr;
  std::byte* own = nullptr;
  Peers peers = {};
  std::byte* multicast = nullptr;
  AddressMap::Cache addresses;
  /// The executor's, but for `cpu_threads`, which the lane's calls renew.
  Geometry geometry = {};
  /// Which of LaneHeader::cpu_threads the next call uses, and what this rank last put there.
  int turn = 0;
  int own_threads = 1;

  [[nodiscard]] LaneHeader* header() const noexcept { return reinterpret_cast<LaneHeader*>(own); }
};

/// A group's own symmetric memory: its FaultFlags and slot locks, then its lanes.
class Lanes {
 public:
  /// Collective.
  Lanes(Step& step, const Team& team, const Allocator& allocator, Mapper& mapper, Device device,
        const Geometry& geometry, int count);

  [[nodiscard]] int count() const noexcept { return static_cast<int>(lanes_.size()); }
  [[nodiscard]] Lane& operator[](int index) noexcept { return lanes_[index]; }
  /// The same memory, for messages. They hold it only while they are posted.
  [[nodiscard]] Lane& for_messages(int index) noexcept { return message_lanes_[index]; }
  /// Throws unless there is such a lane.
  void check(int index) const;
  [[nodiscard]] device::detail::FaultFlags* fault_flags() const noexcept { return fault_flags_; }
  /// See PlainLinks.
  [[nodiscard]] std::uint32_t* slot_locks() const noexcept {
    return reinterpret_cast<std::uint32_t*>(fault_flags_ + 1);
  }
  [[nodiscard]] const Mapping& mapping() const noexcept { return *mapping_; }
  /// Whether no thread is in a call.
  [[nodiscard]] bool are_idle() const noexcept;
  /// On all lanes together.
  [[nodiscard]] std::uint64_t calls() const noexcept;

 private:
  std::shared_ptr<const Mapping> mapping_;
  device::detail::FaultFlags* fault_flags_;
  std::vector<Lane> lanes_;
  std::vector<Lane> message_lanes_;
};

}  // namespace symmem::detail
