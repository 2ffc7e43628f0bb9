#pragma once

#include <cstdint>
#include <string>

#include "driver/cuda_types.hpp"

namespace symmem::detail::cu {

/// One CUDA device and its primary context, which the CUDA runtime and PyTorch use too.
class Gpu {
 public:
  /// Retains the context until the process ends, as the CUDA runtime does: releasing it would wait
  /// for every kernel, and so for peers. Throws if there is no such device.
  static const Gpu& get(int index);

  [[nodiscard]] int index() const noexcept { return index_; }
  [[nodiscard]] Ordinal ordinal() const noexcept { return ordinal_; }
  [[nodiscard]] Context context() const noexcept { return context_; }
  [[nodiscard]] int attribute(int which) const;
  [[nodiscard]] Uuid uuid() const;
  [[nodiscard]] std::string name() const;
  [[nodiscard]] std::size_t free_memory() const;
  /// Whether its kernels can use the address. Needs the context to be current.
  [[nodiscard]] static bool can_reach(const void* pointer);
  /// A set-up copy, complete on return.
  void copy_now(void* to, const void* from, std::size_t bytes) const;
  /// A non-blocking stream for set-up copies, so that they wait for none of the caller's work.
  [[nodiscard]] Stream service_stream() const noexcept { return service_stream_; }

 private:
  explicit Gpu(int index);

  int index_;
  Ordinal ordinal_ = 0;
  Context context_ = nullptr;
  Stream service_stream_ = nullptr;
};

/// Makes a GPU's context current for a scope. It also relaxes the thread's capture mode, so that
/// our calls do not invalidate a graph that the caller is capturing.
class ContextScope {
 public:
  explicit ContextScope(const Gpu& gpu) noexcept;
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

 private:
  Context previous_ = nullptr;
  bool switched_ = false;
  int capture_mode_ = kCaptureModeRelaxed;
};

/// What capture_id() gives for the default stream while another stream's capture forbids its use.
inline constexpr std::uint64_t kForeignCapture = ~std::uint64_t{0};

/// The graph capture that `stream` is part of, or 0. Needs the stream's context to be current.
std::uint64_t capture_id(Stream stream);

}  // namespace symmem::detail::cu
