// cuMemAlloc, pinned host memory, copies and pointer attributes.

#include <cstdlib>
#include <cstring>
#include <vector>

#include "fakes/cuda/memory.hpp"
#include "fakes/cuda/streams.hpp"

namespace symmem::fake {
namespace {

Range& allocate(Address* start, std::size_t bytes, const char* kind) {
  const int device = current_device();
  refuse_during_capture();
  require(bytes != 0);
  void* data = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(data != MAP_FAILED, kOutOfMemory);
  std::memset(data, 0xCD, std::min(bytes, kGranularity));
  *start = address(data);
  Range& range = memory().ranges.try_emplace(*start, bytes, kind).first->second;
  range.devices = {device};
  return range;
}

/// Whether the address is plain host memory, which the GPU cannot reach by itself.
bool is_pageable(Address at) {
  return holder_of(memory().ranges, at) == nullptr &&
         holder_of(memory().reservations, at) == nullptr;
}

bool are_zeros(const std::byte* start, std::size_t bytes) {
  return *start == std::byte{} && std::memcmp(start, start + 1, bytes - 1) == 0;
}

/// Gives whole pages back instead of writing them: 72 ranks clear gigabytes of lanes.
void clear(Address start, std::size_t bytes) {
  const auto page = static_cast<std::size_t>(::getpagesize());
  const std::size_t head = std::min<std::size_t>(-start % page, bytes);
  std::size_t whole = (bytes - head) / page * page;
  if (::madvise(pointer(start + head), whole, MADV_REMOVE) != 0) whole = 0;
  std::memset(pointer(start), 0, head);
  std::memset(pointer(start + head + whole), 0, bytes - head - whole);
}

}  // namespace

void demand_access(int device, const void* start, std::size_t bytes) {
  for (Address at = address(start); at < address(start) + bytes;) {
    const auto* holder = holder_of(memory().ranges, at);
    demand(holder != nullptr && (holder->second.on_host || holder->second.devices.contains(device)),
           "a GPU touches only memory that is mapped and that it has access to");
    at = holder->first + holder->second.bytes;
  }
}

Result cuMemAlloc(Address* start, std::size_t bytes) {
  return call(__func__, [&] { allocate(start, bytes, "cuMemAlloc"); });
}

Result cuMemFree(Address start) {
  return release_call(__func__, [&] {
    refuse_during_capture();
    wait_for_device(current_device());
    const auto node = memory().ranges.extract(start);
    demand(!node.empty() && !node.mapped().physical && !node.mapped().on_host,
           "cuMemFree takes what cuMemAlloc returned");
    ::munmap(pointer(start), node.mapped().bytes);
  });
}

Result cuMemHostAlloc(void** data, std::size_t bytes, unsigned) {
  return call(__func__, [&] {
    Address start = 0;
    allocate(&start, bytes, "pinned host memory").on_host = true;
    *data = pointer(start);
  });
}

Result cuMemHostRegister(void* data, std::size_t bytes, unsigned) {
  return call(__func__, [&] {
    current_device();
    require(bytes != 0 && is_pageable(address(data)));
    memory().ranges.try_emplace(address(data), bytes, "pinned host memory").first->second.on_host =
        true;
  });
}

Result cuMemHostUnregister(void* data) {
  return release_call(__func__, [&] {
    wait_for_device(current_device());
    demand(memory().ranges.erase(address(data)) == 1, "what is unregistered has been registered");
  });
}

Result cuMemcpyAsync(Address to, Address from, std::size_t bytes, Stream stream) {
  return call(__func__, [&] {
    const int device = current_device();
    if (bytes == 0) return;
    for (const Address at : {to, from}) {
      if (!is_pageable(at)) demand_access(device, pointer(at), bytes);
    }
    if (is_pageable(from) && !is_capturing(stream) && are_zeros(pointer(from), bytes)) {
      enqueue(stream, [=] { clear(to, bytes); });
    } else if (is_pageable(from) && !is_capturing(stream)) {
      // The real driver stages a pageable source before it returns...
      enqueue(stream, [to, staged = std::vector(pointer(from), pointer(from + bytes))] {
        std::memcpy(pointer(to), staged.data(), staged.size());
      });
    } else {
      enqueue(stream, [=] { std::memmove(pointer(to), pointer(from), bytes); });
    }
    // ...and has filled a pageable destination.
    if (is_pageable(to) && !is_capturing(stream)) wait_for_stream(stream);
  });
}

Result cuStreamWriteValue32(Stream stream, Address at, std::uint32_t value, unsigned flags) {
  return call(__func__, [&] {
    require(flags == 0 && at % sizeof(value) == 0 && !is_pageable(at));
    demand_access(current_device(), pointer(at), sizeof(value));
    if (loses_writes(current_device(), at)) return;
    enqueue(stream, [=] {
      __atomic_store_n(reinterpret_cast<std::uint32_t*>(pointer(at)), value, __ATOMIC_RELEASE);
    });
  });
}

Result cuMemsetD8Async(Address start, unsigned char value, std::size_t bytes, Stream stream) {
  return call(__func__, [&] {
    demand_access(current_device(), pointer(start), bytes);
    enqueue(stream, [=] { std::memset(pointer(start), value, bytes); });
  });
}

/// Succeeds for a pointer that the driver does not know, with zeros.
Result cuPointerGetAttributes(unsigned count, int* attributes, void** values, Address at) {
  return call(__func__, [&] {
    const int device = current_device();
    const auto* holder = holder_of(memory().ranges, at);
    const bool reachable =
        holder != nullptr && (holder->second.on_host || holder->second.devices.contains(device));
    demand(count == 1 && attributes[0] == kPointerDevicePointer,
           "the fake driver knows every attribute that is asked for");
    *static_cast<Address*>(values[0]) = reachable ? at : 0;
  });
}

}  // namespace symmem::fake
