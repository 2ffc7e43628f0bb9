#pragma once

#include <cstdint>
#include <string>

#include "runtime/cuda/cuda_types.hpp"
#include "runtime/runtime.hpp"

namespace symmem::detail::cu {

/// One CUDA device and its primary context, which the CUDA runtime and PyTorch use too.
class Gpu final : public Runtime {
 public:
  /// Retains the context until the process ends, as the CUDA runtime does: releasing it would wait
  /// for every kernel, and so for peers. Throws if there is no such device.
  SYMMEM_API static const Gpu& get(int index);

  [[nodiscard]] int index() const noexcept { return index_; }
  [[nodiscard]] Ordinal ordinal() const noexcept { return ordinal_; }
  [[nodiscard]] Context context() const noexcept { return context_; }
  [[nodiscard]] int attribute(int which) const;
  [[nodiscard]] Uuid uuid() const;
  [[nodiscard]] std::string name() const { return describe_gpu(index_).name; }
  [[nodiscard]] std::size_t free_memory() const;
  [[nodiscard]] bool can_reach(const void* pointer) const override;
  [[nodiscard]] std::shared_ptr<std::byte> allocate(std::size_t bytes) const override;
  [[nodiscard]] std::shared_ptr<void> pin(void* host_memory, std::size_t bytes) const override;
  [[nodiscard]] std::shared_ptr<CUstream_st> make_stream() const override;
  [[nodiscard]] std::shared_ptr<CUstream_st> make_urgent_stream() const override;
  [[nodiscard]] Stream service_stream() const noexcept override { return service_stream_; }
  [[nodiscard]] const void* identify(Stream stream) const noexcept override;
  [[nodiscard]] std::unique_ptr<detail::Event> make_event(Timing timing) const override;
  void synchronize(Stream stream) const override;
  void synchronize_device() const override;
  void copy(const void* from, void* to, std::size_t bytes, Stream stream) const override;
  void fill(void* to, std::byte value, std::size_t bytes, Stream stream) const override;
  void write_value(std::uint32_t* word, std::uint32_t value, Stream stream) const override;
  [[nodiscard]] std::uint64_t capture_of(Stream stream) const override;
  [[nodiscard]] detail::Graph capture(Stream stream,
                                      const std::function<void()>& enqueue) const override;

 private:
  explicit Gpu(int index);

  int index_;
  Ordinal ordinal_ = 0;
  Context context_ = nullptr;
  Stream service_stream_ = nullptr;
};

/// Makes a GPU's context current for a scope. It also relaxes the thread's capture mode, so that
/// our calls do not invalidate a graph that the caller is capturing. Within another
/// scope of the same GPU it costs next to nothing.
class SYMMEM_API ContextScope {
 public:
  explicit ContextScope(const Gpu& gpu) noexcept;
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

 private:
  const Gpu* outer_;
  Context previous_ = nullptr;
  bool switched_ = false;
  int capture_mode_ = kCaptureModeRelaxed;
};

}  // namespace symmem::detail::cu
