#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "backend/backend.hpp"
#include "protocol/signature.hpp"

namespace symmem::detail {

/// A range of symmetric memory, as it is on every rank.
struct Region {
  /// Of its first byte.
  Location location = kOrdinaryMemory;
  std::byte* local = nullptr;
  std::size_t size = 0;
  std::vector<std::byte*> peers = {};
  std::byte* multicast = nullptr;
  std::shared_ptr<const Mapping> mapping = {};
};

/// Finds the Region that holds a local address. Safe from several threads.
class AddressMap {
 public:
  /// An allocation lies inside a segment, and is found first.
  enum class Layer : std::uint8_t { allocation, segment };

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
  std::array<std::map<std::uintptr_t, const Region*>, 2> layers_;
  std::atomic<std::uint64_t> version_ = 0;
};

}  // namespace symmem::detail
