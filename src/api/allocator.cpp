#include <symmem/allocator.h>

#include <cstddef>
#include <exception>
#include <map>
#include <mutex>
#include <string>

#include "support/errors.hpp"

namespace symmem {
namespace {

/// C callers hold nothing but a pointer, so its owner is kept here.
struct AllocatorTable {
  std::mutex mutex;
  std::map<int, Pool> pools;
  std::map<void*, Buffer<std::byte>> buffers;
};

AllocatorTable& allocator_table() {
  static auto& table = *new AllocatorTable;  // Callers free from their own static destructors.
  return table;
}

thread_local std::string allocator_error;

constexpr int kHostOrdinal = -1;

}  // namespace

Pool allocator_pool(Device device) {
  AllocatorTable& table = allocator_table();
  const std::scoped_lock lock(table.mutex);
  if (device.index() < 0) detail::reject("there is no CUDA device ", device.index());
  const int ordinal = device.is_cuda() ? device.index() : kHostOrdinal;
  return table.pools.try_emplace(ordinal, PoolOptions{.device = device}).first->second;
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
    symmem::AllocatorTable& table = symmem::allocator_table();
    const std::scoped_lock lock(table.mutex);
    return table.buffers.emplace(buffer.data(), buffer).first->first;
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
