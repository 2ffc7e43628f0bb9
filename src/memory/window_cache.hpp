#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "memory/pad_arena.hpp"
#include "memory/registered_pools.hpp"
#include "memory/symmetric_space.hpp"

namespace symmem::detail {

/// One allocation of every rank of a group.
struct WindowState : Region {
  Pad pad;
  std::string why_no_multicast;
};

/// The live allocations that have had their rendezvous in a group.
class WindowCache : public std::enable_shared_from_this<WindowCache> {
 public:
  /// What a rank brings to a rendezvous.
  struct Request {
    Allocation& allocation;
    std::size_t view_offset;
    std::size_t view_bytes;
    bool is_capturing;
  };

  /// A rendezvous that has been exchanged. Nothing changes until commit().
  struct Draft {
    /// Null if all ranks had the window already, and only the view's size is new.
    std::shared_ptr<WindowState> window;
    /// Whether it pairs just the views, which start at different offsets of their allocations.
    bool is_of_views = false;
    PadArena::Draft pad;
    RegisteredPools::Draft segments;
    /// Of all ranks.
    std::vector<PadArena::Slot> released_pads;
    std::size_t own_released_pads = 0;
  };

  WindowCache(std::shared_ptr<SymmetricSpace> space, PadArena& pads, RegisteredPools& pools,
              Device device);

  /// Local. Null unless the allocation has had its rendezvous with a view of this size.
  [[nodiscard]] std::shared_ptr<const WindowState> find(const Allocation& allocation,
                                                        std::size_t view_bytes);

  /// Collective, one at a time with its commit().
  [[nodiscard]] Draft exchange(Step& step, const Request& request);
  [[nodiscard]] std::shared_ptr<const WindowState> commit(Draft draft, const Request& request);

  /// Those of the live allocations in that segment.
  [[nodiscard]] Ranges extents_in(const Segment& segment);

  /// Forgets every allocation. Windows keep their state.
  void clear() noexcept;

 private:
  struct Entry {
    /// Null if there are only `view_windows`.
    std::shared_ptr<const WindowState> window = {};
    std::vector<std::size_t> view_sizes = {};
    /// Never looked up: a rank that repeats its view cannot know that its peers do.
    std::vector<std::shared_ptr<const WindowState>> view_windows = {};
  };

  void map_new_segments(Step& step, const Allocation& allocation,
                        std::vector<SymmetricSpace::Place>& places);
  void forget(const Allocation& allocation) noexcept;
  void release(Entry entry, Stream stream) noexcept;

  std::shared_ptr<SymmetricSpace> space_;
  PadArena& pads_;
  RegisteredPools& pools_;
  /// The streams of freed allocations, whose kernels may still use a window; null on the host.
  std::unique_ptr<QueuedWork> frees_;
  std::uint64_t windows_made_ = 0;

  std::mutex mutex_;
  std::unordered_map<const Allocation*, Entry> entries_;
  /// A graph may use the pad of a buffer that was freed during its capture.
  std::vector<std::shared_ptr<const void>> captured_pads_;
};

}  // namespace symmem::detail
