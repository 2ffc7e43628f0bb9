#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <utility>

#include <symmem/buffer.hpp>
#include <symmem/export.hpp>
#include <symmem/types.hpp>

namespace symmem {
namespace detail {
class PoolState;
}

struct PoolOptions {
  Device device = {};
  /// Must be the backend of the groups that the pool's buffers join.
  Backend backend = Backend::automatic;
  /// The most bytes that the pool may hold, in use and cached.
  std::size_t limit = std::numeric_limits<std::size_t>::max();
};

struct PoolStatistics {
  std::size_t used_bytes = 0;
  std::size_t peak_used_bytes = 0;
  /// Held from the backend: in use or cached.
  std::size_t reserved_bytes = 0;
  std::size_t segments = 0;
  std::size_t allocations = 0;
  /// Allocations that needed no new segment.
  std::size_t cache_hits = 0;
};

/// How a group knows a pool's segments. See Group::register_pool.
enum class Registration : std::uint8_t {
  symmetric,  ///< Mapped on every rank: collectives, ours and NCCL's, use them without copies.
  local,      ///< Known to this rank's backend alone. Ranks may allocate differently.
};

/// When segments that a registered pool makes later are registered. Until then they count as
/// ordinary memory.
enum class NewSegments : std::uint8_t {
  deferred,   ///< At the next collective rendezvous, sync_pool() or reserve().
  immediate,  ///< As they are made, so a symmetric pool's allocation may wait for the peers.
};

/// A caching allocator of memory that groups can share. It needs no group, never waits for a peer,
/// and is safe to use from several threads. Copies refer to the same pool. In a child of fork it
/// starts empty.
class SYMMEM_API Pool {
 public:
  explicit Pool(const PoolOptions& options = {});
  Pool(const Pool&) = default;
  Pool& operator=(const Pool&) = default;
  ~Pool() = default;

  /// On a GPU the buffer is valid in the order of `stream`, which must outlive it.
  template <class T>
  [[nodiscard]] Buffer<T> allocate(std::size_t count, Stream stream = nullptr) const {
    return Buffer<T>(allocate_bytes(count, sizeof(T), stream));
  }

  /// Returns every unused segment to the backend.
  void trim() const;
  void set_limit(std::size_t bytes) const;

  [[nodiscard]] PoolStatistics statistics() const;
  [[nodiscard]] Device device() const noexcept;
  [[nodiscard]] Backend backend() const noexcept;

 private:
  friend class Group;
  explicit Pool(std::shared_ptr<detail::PoolState> state) noexcept : state_(std::move(state)) {}
  [[nodiscard]] detail::Bytes allocate_bytes(std::size_t count, std::size_t element_size,
                                             Stream stream) const;

  std::shared_ptr<detail::PoolState> state_;
};

}  // namespace symmem
