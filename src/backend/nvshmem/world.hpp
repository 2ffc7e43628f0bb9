#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <vector>

#include "backend/backend.hpp"
#include "backend/nvshmem/arena.hpp"
#include "backend/nvshmem/nvshmem_api.hpp"

namespace symmem::detail::nvshmem {

/// The process's one NVSHMEM, which all groups share. It is never finalised: that is collective,
/// and a rank that closes or exits waits for no peer.
class World {
 public:
  static World& get();

  /// Collective. The first group starts NVSHMEM, unless the process has, and reserves the arena.
  /// Returns each rank's PE number.
  std::vector<int> join(Step& step, const MapperContext& context);

  /// Collective. The team of just these PEs, made at first need.
  TeamHandle team_of(Step& step, const MapperContext& context, const std::vector<int>& pes);

  /// Null until a group has joined.
  [[nodiscard]] Arena* arena() const noexcept { return arena_; }

 private:
  void check_before_start(Step& step, const MapperContext& context, std::size_t capacity) const;
  void start(Step& step, const MapperContext& context);
  void reserve_arena(Step& step, const MapperContext& context, std::size_t capacity);
  void run(Step& step, const MapperContext& context, const char* name, std::function<void()> call);

  /// NVSHMEM takes one call at a time.
  std::mutex mutex_;
  /// Set while a collective call is under way, and for ever if one fails.
  bool is_broken_ = false;
  std::atomic<Arena*> arena_ = nullptr;
  /// Tells this job's NVSHMEM from another's.
  std::uint64_t identity_ = 0;
  std::map<std::vector<int>, TeamHandle> teams_;
};

/// The arena's size: SYMMEM_NVSHMEM_ARENA, or the default.
std::size_t arena_capacity();

}  // namespace symmem::detail::nvshmem
