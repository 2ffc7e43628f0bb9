#include <symmem/allocator.h>

#include <pthread.h>

#include <cstddef>
#include <exception>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "api/bindings.hpp"
#include "support/errors.hpp"
#include "support/fork.hpp"

namespace symmem {
namespace {

/// C callers hold nothing but a pointer, so its owner is kept here.
struct AllocatorTable {
  struct Entry {
    Buffer<std::byte> buffer;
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

void detail::set_allocator_pool(const Pool& pool) {
  AllocatorTable& table = allocator_table();
  Pool replaced = pool;  // Destroyed outside the lock.
  const std::scoped_lock lock(table.mutex);
  std::swap(replaced, table.pools.try_emplace(ordinal_of(pool.device()), pool).first->second);
}

void detail::add_to_allocator(const Buffer<std::byte>& buffer) {
  AllocatorTable& table = allocator_table();
  const std::scoped_lock lock(table.mutex);
  table.buffers.emplace(buffer.data(), AllocatorTable::Entry{buffer});
}

std::optional<Buffer<std::byte>> detail::find_in_allocator(const void* address) {
  AllocatorTable& table = allocator_table();
  const std::scoped_lock lock(table.mutex);
  auto after = table.buffers.upper_bound(address);
  if (after == table.buffers.begin()) return std::nullopt;
  const auto& [buffer, process] = (--after)->second;
  const bool holds_it = address == buffer.data() || std::less<const void*>()(address, buffer.end());
  return holds_it && !process.is_inherited() ? std::optional(buffer) : std::nullopt;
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
    symmem::detail::add_to_allocator(buffer);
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
