#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include <symmem/device/watch.hpp>

#include "backend/backend.hpp"
#include "group/failure/flight_record.hpp"
#include "memory/address_map.hpp"
#include "protocol/call.hpp"
#include "protocol/lane.hpp"

namespace symmem::detail {

/// The host's side of a lane.
struct alignas(kLinePair) Lane {
  /// Set while a thread is in a call. That thread alone uses the cache and notes collectives.
  std::atomic<bool> is_busy = false;
  FlightRecord* record = nullptr;
  std::byte* own = nullptr;
  Peers peers = {};
  std::byte* multicast = nullptr;
  AddressMap::Cache addresses;

  [[nodiscard]] LaneHeader* header() const noexcept { return reinterpret_cast<LaneHeader*>(own); }
};

/// A group's own symmetric memory: its FaultFlags, then its lanes.
class Lanes {
 public:
  /// Collective.
  Lanes(Step& step, const Team& team, const Allocator& allocator, Mapper& mapper, Device device,
        const LaneLayout& layout, int count);

  [[nodiscard]] int count() const noexcept { return static_cast<int>(lanes_.size()); }
  [[nodiscard]] Lane& operator[](int index) noexcept { return lanes_[index]; }
  [[nodiscard]] device::detail::FaultFlags* fault_flags() const noexcept { return fault_flags_; }
  [[nodiscard]] const Mapping& mapping() const noexcept { return *mapping_; }
  /// Whether no thread is in a call.
  [[nodiscard]] bool are_idle() const noexcept;
  /// On all lanes together.
  [[nodiscard]] std::uint64_t calls() const noexcept;

 private:
  std::shared_ptr<const Mapping> mapping_;
  device::detail::FaultFlags* fault_flags_;
  std::vector<Lane> lanes_;
};

}  // namespace symmem::detail
