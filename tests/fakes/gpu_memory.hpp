#pragma once

#include <cstddef>
#include <map>

#include "fakes/cuda/api.hpp"
#include "fakes/cuda/call.hpp"
#include "fakes/meeting.hpp"

// What the fake NCCL and NVSHMEM build from the fake driver. No test can make these calls fail.
namespace symmem::fake {

/// The ordinal of the thread's context. Without one, the real libraries would take device 0.
int device_in_use();

/// Whether two ranks of the meeting use one GPU. Collective.
bool is_a_gpu_shared(Meeting& meeting);

/// Whether a link between two GPUs of the meeting is of that kind. Collective.
bool has_link(Meeting& meeting, Wiring kind);

/// A range of addresses, with memory mapped here and there.
class AddressRange {
 public:
  explicit AddressRange(std::size_t bytes);
  AddressRange(const AddressRange&) = delete;
  AddressRange& operator=(const AddressRange&) = delete;
  ~AddressRange();

  [[nodiscard]] std::byte* data() const { return pointer(start_); }

  /// Returns false if the GPU has too little memory.
  bool map_new(std::size_t offset, std::size_t bytes);
  void map(std::size_t offset, std::size_t bytes, FileName memory);
  void map(std::size_t offset, std::size_t bytes, MemoryHandle handle);
  void unmap(std::size_t offset);

 private:
  Address start_ = 0;
  std::size_t bytes_;
  std::map<std::size_t, std::size_t> mapped_;
};

/// The name of the memory that is mapped at exactly these bytes.
FileName name_of_allocation(const void* start, std::size_t bytes);

/// A multicast object of a meeting's GPUs, mapped.
class MulticastRange {
 public:
  /// Collective.
  MulticastRange(Meeting& meeting, std::size_t bytes);
  ~MulticastRange();

  [[nodiscard]] std::byte* data() const { return range_.data(); }
  void bind(std::size_t offset, const void* start, std::size_t bytes);
  void unbind(std::size_t offset);

 private:
  int device_;
  AddressRange range_;
  MemoryHandle handle_ = 0;
  std::map<std::size_t, std::size_t> bound_;
};

}  // namespace symmem::fake
