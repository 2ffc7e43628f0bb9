// The allocators behind torch's memory pools.
//
// Each has pools of its own, so that registering one MemPool leaves the others alone. Torch calls
// plain functions and does not say for which MemPool, so each has its own function too.

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include <nanobind/stl/tuple.h>

#include <symmem/allocator.h>
#include <symmem/symmem.hpp>

#include "api/bindings.hpp"
#include "arguments.hpp"
#include "module.hpp"
#include "support/text.hpp"

namespace symmem::python {
namespace {

using namespace nb::literals;

/// Any more share the last.
constexpr std::size_t kAllocators = 256;

class SegmentAllocators {
 public:
  static SegmentAllocators& instance() {
    static auto& allocators = *new SegmentAllocators;  // Torch frees from static destructors.
    return allocators;
  }

  std::size_t add(Backend backend) {
    const std::scoped_lock lock(mutex_);
    if (backends_.size() < kAllocators) backends_.push_back(backend);
    return backends_.size() - 1;
  }

  /// `ordinal` is as for symmem_alloc().
  Pool pool_of(std::size_t allocator, int ordinal) {
    const std::scoped_lock lock(mutex_);
    const PoolOptions options{ordinal < 0 ? Device::host() : Device::cuda(ordinal),
                              backends_.at(allocator)};
    return pools_.try_emplace({allocator, ordinal}, options).first->second;
  }

  std::optional<std::size_t> owner_of(std::uintptr_t segment) {
    const std::scoped_lock lock(mutex_);
    const auto found = owners_.find(reinterpret_cast<void*>(segment));
    return found == owners_.end() ? std::nullopt : std::optional(found->second);
  }

  /// Torch answers null by emptying its cache, trying again and reporting a full GPU. So any other
  /// cause is thrown, which reaches the user as a RuntimeError.
  void* allocate(std::size_t allocator, std::size_t bytes, int ordinal, Stream stream) {
    const Pool pool = pool_of(allocator, ordinal);
    const auto allocations = pool.statistics().allocations;
    try {
      const Buffer<std::byte> segment = pool.allocate<std::byte>(bytes, stream);
      detail::add_to_allocator(segment, detail::Holds::pieces);
      const std::scoped_lock lock(mutex_);
      owners_[segment.data()] = allocator;
      return segment.data();
    } catch (const Error& error) {
      const bool was_refused = pool.statistics().allocations != allocations;
      const bool is_arena = pool.backend() == Backend::nvshmem;
      if (error.code() != ErrorCode::out_of_memory || was_refused || is_arena) throw;
      return nullptr;
    }
  }

  /// Torch is the cache, so the pools keep nothing. A handle may have held an earlier segment.
  void free(void* segment) {
    std::unique_lock lock(mutex_);
    owners_.erase(segment);
    const auto pools = pools_;
    lock.unlock();
    symmem_free(segment, 0, 0, nullptr);
    for (const auto& [key, pool] : pools) pool.trim();
  }

 private:
  std::mutex mutex_;
  std::vector<Backend> backends_;
  std::map<std::pair<std::size_t, int>, Pool> pools_;
  std::map<void*, std::size_t> owners_;
};

template <std::size_t kAllocator>
void* allocate_segment(std::size_t bytes, int ordinal, Stream stream) {
  return SegmentAllocators::instance().allocate(kAllocator, bytes, ordinal, stream);
}

void free_segment(void* segment, std::size_t /*bytes*/, int /*ordinal*/, Stream /*stream*/) {
  SegmentAllocators::instance().free(segment);
}

constexpr auto kAllocateSegment = []<std::size_t... kEach>(std::index_sequence<kEach...>) {
  return std::array{&allocate_segment<kEach>...};
}
(std::make_index_sequence<kAllocators>());

}  // namespace

void bind_mem_pool(nb::module_& module) {
  module.def(
      "_new_allocator",
      [](std::string_view backend) {
        const std::size_t allocator =
            SegmentAllocators::instance().add(detail::parse_backend(backend, "backend"));
        return std::tuple(allocator, reinterpret_cast<std::uintptr_t>(kAllocateSegment[allocator]),
                          reinterpret_cast<std::uintptr_t>(&free_segment));
      },
      "backend"_a, "Its number, and the addresses of its two functions.");
  module.def(
      "_allocator_of",
      [](std::uintptr_t segment) { return SegmentAllocators::instance().owner_of(segment); },
      "segment"_a);
  module.def(
      "_allocator_pool",
      [](std::size_t allocator, int ordinal) {
        return SegmentAllocators::instance().pool_of(allocator, ordinal);
      },
      "allocator"_a, "ordinal"_a);
  module.def("_compare_registered_pools", &detail::compare_registered_pools, "group"_a);
}

}  // namespace symmem::python
