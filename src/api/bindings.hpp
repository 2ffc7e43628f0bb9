#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include <symmem/group.hpp>

#include "bootstrap/shm/normal_exit.hpp"

// What the Python package needs beyond the public API. It ships with its own copy of the library,
// so these may change with any release.
namespace symmem::detail {

/// Refers to a group without keeping the rank in it.
class SYMMEM_API WeakGroup {
 public:
  explicit WeakGroup(const Group& group) noexcept;
  [[nodiscard]] bool expired() const noexcept { return state_.expired(); }
  [[nodiscard]] std::optional<Group> lock() const noexcept;

 private:
  std::weak_ptr<GroupState> state_;
};

/// Group::from_store for the `ranks` of `parent`, in that order. It ends at once if the parent
/// knows that one of them is lost.
SYMMEM_API Group from_store_within(const Group& parent, std::span<const int> ranks,
                                   const std::shared_ptr<Store>& store, int rank,
                                   const GroupOptions& options);

/// Local: whether the address lies in an allocation that has had its rendezvous in the group.
SYMMEM_API bool has_window(const Group& group, const void* address);

enum class CallKind : std::uint8_t { collective, message };

/// Counts a call whose arguments were refused before they reached the library, so that the next one
/// is not paired with the peers' current one.
SYMMEM_API void count_rejected_call(const Group& group, CallKind kind, const Options& options);

/// A barrier at which the ranks also compare a size, and a digest of whatever else must agree.
SYMMEM_API void barrier_over(const Group& group, std::size_t count, std::uint64_t digest,
                             const Options& options);

/// From now on the ranks compare the segments of symmetric pools, as they do on the nccl backend.
/// For a caller who also registers those as NCCL's windows.
SYMMEM_API void compare_registered_pools(const Group& group);

// The table behind symmem_alloc(). What a child of fork has inherited is not found in it.

/// What a buffer is to the user: one array, or a segment that another allocator cuts up.
enum class Holds : std::uint8_t { one_array, pieces };

/// Holds the buffer until symmem_free().
SYMMEM_API void add_to_allocator(const Buffer<std::byte>& buffer, Holds holds);
SYMMEM_API bool is_in_allocator(const void* address);
/// What to rendezvous for those bytes: the array that has them, or else a new allocation of just
/// them, which is used on `stream`.
SYMMEM_API std::optional<Buffer<std::byte>> find_in_allocator(const void* address,
                                                              std::size_t bytes, Stream stream);

}  // namespace symmem::detail
