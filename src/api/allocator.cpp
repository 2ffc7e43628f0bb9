#include <symmem/allocator.h>

#include <pthread.h>

#include <cstddef>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "api/bindings.hpp"
#include "memory/pool_state.hpp"
#include "support/errors.hpp"
#include "support/fork.hpp"

namespace symmem {
namespace {

/// C callers hold nothing but a pointer, so its owner is kept here.
struct AllocatorTable {
  struct Entry {
    Buffer<std::byte> buffer;
    detail::Holds holds;
    detail::ForkStamp process = {};
  };

  /// A fork waits for it, so nothing slow may happen under it.
  std::mutex mutex;
  std::map<int, Pool> pools;
  std::map<const void*, Entry> buffers;
};

AllocatorTable& allocator_table() {
  static auto& table = *new AllocatorTable;  // Callers free from their own static destructors.
  return table;
}

/// A child needs the table whole: it may hold the same pools, and free what it has inherited.
[[gnu::constructor]] void hold_table_across_forks() {
  const auto unlock = [] { allocator_table().mutex.unlock(); };
  ::pthread_atfork([] { allocator_table().mutex.lock(); }, unlock, unlock);
}

std::optional<AllocatorTable::Entry> entry_at(const void* address) {
  AllocatorTable& table = allocator_table();
  const std::scoped_lock lock(table.mutex);
  auto after = table.buffers.upper_bound(address);
  if (after == table.buffers.begin()) return std::nullopt;
  const AllocatorTable::Entry& entry = (--after)->second;
  const bool has_it =
      address == entry.buffer.data() || std::less<const void*>()(address, entry.buffer.end());
  return has_it && !entry.process.is_inherited() ? std::optional(entry) : std::nullopt;
}

thread_local std::string allocator_error;

constexpr int kHostOrdinal = -1;

int ordinal_of(Device device) {
  if (device.index() < 0) detail::reject("there is no CUDA device ", device.index());
  return device.is_cuda() ? device.index() : kHostOrdinal;
}

}  // namespace

Pool allocator_pool(Device device) {
  AllocatorTable& table = allocator_table();
  const int ordinal = ordinal_of(device);
  {
    const std::scoped_lock lock(table.mutex);
    if (const auto found = table.pools.find(ordinal); found != table.pools.end()) {
      return found->second;
    }
  }
  const Pool pool({.device = device});
  const std::scoped_lock lock(table.mutex);
  return table.pools.try_emplace(ordinal, pool).first->second;
}

struct detail::BufferAccess {
  static Buffer<std::byte> piece_of(const Buffer<std::byte>& buffer, std::size_t offset,
                                    std::size_t bytes, Stream stream) {
    Bytes piece = buffer.slice(offset, bytes).bytes_;
    const auto at = static_cast<std::size_t>(piece.data - piece.allocation->data());
    piece.allocation = std::make_shared<Allocation>(piece.allocation, at, bytes, stream);
    return Buffer<std::byte>(std::move(piece));
  }
};

void detail::add_to_allocator(const Buffer<std::byte>& buffer, Holds holds) {
  AllocatorTable& table = allocator_table();
  const std::scoped_lock lock(table.mutex);
  table.buffers.emplace(buffer.data(), AllocatorTable::Entry{buffer, holds});
}

bool detail::is_in_allocator(const void* address) {
  return entry_at(address).has_value();
}

std::optional<Buffer<std::byte>> detail::find_in_allocator(const void* address, std::size_t bytes,
                                                           Stream stream) {
  const std::optional<AllocatorTable::Entry> entry = entry_at(address);
  if (!entry) return std::nullopt;
  if (entry->holds == Holds::one_array) return entry->buffer;
  const auto offset = static_cast<const std::byte*>(address) - entry->buffer.data();
  return BufferAccess::piece_of(entry->buffer, offset, bytes, stream);
}

}  // namespace symmem

using symmem::allocator_error;

void* symmem_alloc(size_t bytes, int device, void* stream) {
  using symmem::Device;
  allocator_error.clear();
  try {
    const symmem::Pool pool = symmem::allocator_pool(
        device == symmem::kHostOrdinal ? Device::host() : Device::cuda(device));
    // Outside the lock: in a pool that registers at once, this waits for the peers.
    const auto buffer = pool.allocate<std::byte>(bytes, static_cast<symmem::Stream>(stream));
    symmem::detail::add_to_allocator(buffer, symmem::detail::Holds::pieces);
    return buffer.data();
  } catch (const std::exception& error) {
    allocator_error = error.what();
    return nullptr;
  }
}

void symmem_free(void* pointer, size_t /*bytes*/, int /*device*/, void* /*stream*/) {
  symmem::AllocatorTable& table = symmem::allocator_table();
  std::unique_lock lock(table.mutex);
  const auto owner = table.buffers.extract(pointer);
  lock.unlock();
  allocator_error = owner || pointer == nullptr
                        ? ""
                        : "symmem_free: the pointer is not from symmem_alloc, or is free already";
}

const char* symmem_allocator_error(void) {
  return allocator_error.c_str();
}
