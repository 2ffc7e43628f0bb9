#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include <symmem/types.hpp>

namespace symmem::detail {

/// A point in a stream.
class Event {
 public:
  virtual ~Event() = default;
  /// Moves it to the end of what `stream` holds now.
  virtual void record(Stream stream) = 0;
  /// Holds back what is enqueued on `stream` from now on.
  virtual void hold_back(Stream stream) const = 0;
  /// Also true if the device has failed, as the work will then never run.
  [[nodiscard]] virtual bool is_reached() const = 0;
  virtual void wait() const = 0;
  /// For two timed events that have been reached.
  [[nodiscard]] virtual double seconds_since(const Event& earlier) const = 0;
};

/// Enqueues captured work on a stream.
using Graph = std::function<void(Stream)>;

/// Streams, events, copies and capture on one device. Above exec/ and backend/, this is all that
/// the library knows of a GPU. On the host, work is done as it is enqueued. Safe from any thread.
class Runtime {
 public:
  /// What capture_of() gives for the default stream while another's capture forbids its use.
  static constexpr std::uint64_t kForeignCapture = ~std::uint64_t{0};

  enum class Timing : bool { off, on };

  /// It lasts until the process ends. Throws if there is no such device.
  SYMMEM_API static const Runtime& of(Device device);

  /// Whether work on the device can use the address.
  [[nodiscard]] virtual bool can_reach(const void* address) const = 0;
  /// Ordinary memory, aligned to 256 bytes. Allocating and freeing may wait for all running work.
  [[nodiscard]] virtual std::shared_ptr<std::byte> allocate(std::size_t bytes) const = 0;

  /// Speeds up copies of host memory while the result lives; null if that cannot be had. Dropping
  /// it may wait for all running work.
  [[nodiscard]] virtual std::shared_ptr<void> pin(void* host_memory, std::size_t bytes) const = 0;

  /// One that waits for no other stream.
  [[nodiscard]] virtual std::shared_ptr<CUstream_st> make_stream() const = 0;
  /// The same, whose kernels go ahead of others that wait for room on the device.
  [[nodiscard]] virtual std::shared_ptr<CUstream_st> make_urgent_stream() const = 0;
  /// The library's own such stream, for set-up.
  [[nodiscard]] virtual Stream service_stream() const noexcept = 0;
  /// Tells streams apart, also where one handle names another on each thread.
  [[nodiscard]] virtual const void* identify(Stream stream) const noexcept = 0;
  [[nodiscard]] virtual std::unique_ptr<Event> make_event(Timing timing) const = 0;
  virtual void synchronize(Stream stream) const = 0;
  /// Waits for all of this process's work on the device, and so for the peers that it waits for.
  virtual void synchronize_device() const = 0;

  // In stream order.
  virtual void copy(const void* from, void* to, std::size_t bytes, Stream stream) const = 0;
  virtual void fill(void* to, std::byte value, std::size_t bytes, Stream stream) const = 0;
  /// A release store.
  virtual void write_value(std::uint32_t* word, std::uint32_t value, Stream stream) const = 0;

  /// The graph capture that `stream` is part of, or 0.
  [[nodiscard]] virtual std::uint64_t capture_of(Stream stream) const = 0;
  /// Records what `enqueue` puts on the stream, without running it.
  [[nodiscard]] virtual Graph capture(Stream stream,
                                      const std::function<void()>& enqueue) const = 0;

  // For set-up: complete on return, and waiting for none of the caller's streams.
  void copy_now(const void* from, void* to, std::size_t bytes) const;
  void zero_now(void* to, std::size_t bytes) const;

 protected:
  ~Runtime() = default;
};

struct GpuInfo {
  int index = 0;
  std::string name = {};
  /// "9.0".
  std::string compute_capability = {};
  int multiprocessors = 0;
};

// Each is defined in a folder of its own; the GPU's by the vendor's that the build takes.
const Runtime& host_runtime() noexcept;
const Runtime& gpu_runtime(int index);
/// Unlike gpu_runtime(), it makes no context on the device.
SYMMEM_API GpuInfo describe_gpu(int index);

}  // namespace symmem::detail
