#pragma once

#include <cstddef>
#include <utility>

#include "backend/backend.hpp"
#include "runtime/cuda/gpu.hpp"
#include "support/unique_fd.hpp"

// Owners for the objects of the driver's virtual-memory API. Everything but the destructors needs
// the GPU's context to be current.
namespace symmem::detail::cu {

/// A reference to physical memory, of this process or another.
class Physical {
 public:
  static Physical create(const Gpu& gpu, std::size_t bytes, int handle_types);
  /// From another Physical's offer().
  static Physical import(const Message& offer);

  explicit Physical(MemoryHandle handle) noexcept : handle_(handle) {}
  Physical(Physical&& other) noexcept : handle_(std::exchange(other.handle_, 0)) {}
  Physical& operator=(Physical&& other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Physical();

  [[nodiscard]] MemoryHandle handle() const noexcept { return handle_; }
  /// A descriptor, or a fabric handle at the start of the bytes.
  [[nodiscard]] Message offer(int handle_type) const;

 private:
  MemoryHandle handle_;
};

/// Physical memory at an address that `gpu` can read and write.
class MappedMemory final : public Reservation {
 public:
  MappedMemory(const Gpu& gpu, Physical physical, std::size_t bytes);
  ~MappedMemory() override;

  [[nodiscard]] const Gpu& gpu() const noexcept { return gpu_; }
  [[nodiscard]] const Physical& physical() const noexcept { return physical_; }
  /// Lasts until detach().
  void grant_access(const Gpu& gpu) const;

  // Each does nothing if it has been done.
  void detach() noexcept override;
  void attach() override;
  void attach(Physical physical);

 private:
  const Gpu& gpu_;
  Physical physical_;
};

std::size_t allocation_granularity(const Gpu& gpu);

/// The kinds of handle that this process can share on `gpu`. The device's attribute does not tell
/// whether fabric handles are permitted, so they are tried once.
int shareable_handle_types(const Gpu& gpu);

}  // namespace symmem::detail::cu
