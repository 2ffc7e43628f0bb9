#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "protocol/signature.hpp"

namespace symmem::detail {

/// A range of this rank's memory that its peers have mapped.
struct Region {
  /// Of its first byte.
  Location location = kOrdinaryMemory;
  std::byte* local = nullptr;
  std::size_t size = 0;
  /// Of use only in a call whose signatures show the same Location on every rank.
  std::byte* multicast = nullptr;

  // Only where the ranks have paired a range each.
  /// The same on every rank, and for no other pairing.
  std::uint64_t number = 0;
  std::vector<std::byte*> peers = {};
  /// What keeps those addresses valid.
  std::vector<std::shared_ptr<const void>> owners = {};
};

/// Finds the Region that holds a local address. Safe from several threads.
class AddressMap {
 public:
  /// Searched in this order.
  enum class Layer : std::uint8_t { window, registered_segment, segment };

  /// One thread's recent answers, so that a call on familiar memory takes no lock.
  class Cache {
    friend class AddressMap;
    struct Entry {
      std::uintptr_t begin = 0;
      std::uintptr_t size = 0;
      const Region* region = nullptr;
    };
    std::uint64_t version_ = 0;
    std::array<Entry, 4> entries_ = {};
    std::size_t next_ = 0;
  };

  /// The region must stay alive until it is erased.
  void insert(Layer layer, const Region& region);
  void erase(Layer layer, const Region& region) noexcept;
  void clear() noexcept;

  /// Null for ordinary memory. Valid while the memory at `address` stays allocated.
  [[nodiscard]] const Region* find(const void* address, Cache& cache) const {
    const auto at = reinterpret_cast<std::uintptr_t>(address);
    // Relaxed: whatever made this memory symmetric happened before the call that uses it.
    if (cache.version_ == version_.load(std::memory_order_relaxed)) {
      for (const Cache::Entry& entry : cache.entries_) {
        if (at - entry.begin < entry.size) return entry.region;
      }
    }
    return search(at, cache);
  }

 private:
  const Region* search(std::uintptr_t at, Cache& cache) const;

  mutable std::mutex mutex_;
  std::array<std::map<std::uintptr_t, const Region*>, 3> layers_;
  std::atomic<std::uint64_t> version_ = 0;
};

}  // namespace symmem::detail
