#include <chrono>
#include <cstring>
#include <new>

#include <symmem/device/atomics.hpp>

#include "runtime/runtime.hpp"

namespace symmem::detail {
namespace {

class HostEvent final : public Event {
 public:
  void record(Stream) override { time_ = std::chrono::steady_clock::now(); }
  void hold_back(Stream) const override {}
  [[nodiscard]] bool is_reached() const override { return true; }
  void wait() const override {}
  [[nodiscard]] double seconds_since(const Event& earlier) const override {
    return std::chrono::duration<double>(time_ - static_cast<const HostEvent&>(earlier).time_)
        .count();
  }

 private:
  std::chrono::steady_clock::time_point time_;
};

class HostRuntime final : public Runtime {
 public:
  [[nodiscard]] bool can_reach(const void*) const override { return true; }
  [[nodiscard]] std::shared_ptr<std::byte> allocate(std::size_t bytes) const override {
    static constexpr std::align_val_t kAlignment{256};
    return {static_cast<std::byte*>(::operator new(bytes, kAlignment)),
            [](std::byte* memory) { ::operator delete(memory, kAlignment); }};
  }
  [[nodiscard]] std::shared_ptr<void> pin(void*, std::size_t) const override { return nullptr; }

  [[nodiscard]] std::shared_ptr<CUstream_st> make_stream() const override { return nullptr; }
  [[nodiscard]] std::shared_ptr<CUstream_st> make_urgent_stream() const override { return nullptr; }
  [[nodiscard]] Stream service_stream() const noexcept override { return nullptr; }
  [[nodiscard]] const void* identify(Stream) const noexcept override { return nullptr; }
  [[nodiscard]] std::unique_ptr<Event> make_event(Timing) const override {
    return std::make_unique<HostEvent>();
  }
  void synchronize(Stream) const override {}
  void synchronize_device() const override {}

  void copy(const void* from, void* to, std::size_t bytes, Stream) const override {
    if (bytes != 0) std::memmove(to, from, bytes);
  }
  void fill(void* to, std::byte value, std::size_t bytes, Stream) const override {
    if (bytes != 0) std::memset(to, std::to_integer<int>(value), bytes);
  }
  void write_value(std::uint32_t* word, std::uint32_t value, Stream) const override {
    device::detail::store_release(word, value);
  }

  [[nodiscard]] std::uint64_t capture_of(Stream) const override { return 0; }
  [[nodiscard]] Graph capture(Stream, const std::function<void()>& enqueue) const override {
    return [enqueue](Stream) { enqueue(); };
  }
};

}  // namespace

const Runtime& host_runtime() noexcept {
  static constexpr HostRuntime kRuntime;
  return kRuntime;
}

}  // namespace symmem::detail
