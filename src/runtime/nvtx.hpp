#pragma once

#include <string_view>

namespace symmem::detail::nvtx {

struct Profiler {
  int (*push)(const char* name);
  int (*pop)();
};

/// Null unless a profiler has started this process, and the library was built with NVTX's header.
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
