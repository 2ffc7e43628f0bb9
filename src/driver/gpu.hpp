#pragma once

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
  [[nodiscard]] Context context() const noexcept { return context_; }
  [[nodiscard]] int attribute(int which) const;
  [[nodiscard]] Uuid uuid() const;
  [[nodiscard]] std::string name() const;

 private:
  explicit Gpu(int index);

  int index_;
  Ordinal ordinal_ = 0;
  Context context_ = nullptr;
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

}  // namespace symmem::detail::cu
