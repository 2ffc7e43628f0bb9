#include "runtime/nvtx.hpp"

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#endif

#include <array>
#include <cstdio>
#include <cstdlib>

namespace symmem::detail::nvtx {

const Profiler* find_profiler() {
#ifdef NVTX_VERSION
  static constexpr Profiler kProfiler = {nvtxRangePushA, nvtxRangePop};
  if (::secure_getenv("NVTX_INJECTION64_PATH") != nullptr) return &kProfiler;
#endif
  return nullptr;
}

void Range::begin(const Profiler& profiler, std::string_view name) noexcept {
  std::array<char, 64> text{};
  std::snprintf(text.data(), text.size(), "symmem::%.*s", static_cast<int>(name.size()),
                name.data());
  profiler.push(text.data());
}

}  // namespace symmem::detail::nvtx
