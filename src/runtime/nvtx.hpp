#pragma once

#include <string_view>

// NVTX has no library. A profiler names its own in NVTX_INJECTION64_PATH, and each module that
// makes ranges loads that and lets it fill in a table of functions.
namespace symmem::detail::nvtx {

struct Profiler {
  int (*push)(const char* name);
  int (*pop)();
};

/// Null unless a profiler has started this process. The first call loads it.
const Profiler* find_profiler();

/// Marks a scope as "symmem::NAME". Without a profiler it costs two predictable branches.
class Range {
 public:
  Range(const Profiler* profiler, std::string_view name) noexcept : profiler_(profiler) {
    if (profiler_ != nullptr) [[unlikely]] {
      begin(*profiler_, name);
    }
  }
  Range(const Range&) = delete;
  Range& operator=(const Range&) = delete;
  ~Range() {
    if (profiler_ != nullptr) [[unlikely]] {
      profiler_->pop();
    }
  }

 private:
  [[gnu::cold]] static void begin(const Profiler& profiler, std::string_view name) noexcept;

  const Profiler* profiler_;
};

}  // namespace symmem::detail::nvtx
