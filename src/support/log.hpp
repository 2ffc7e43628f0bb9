#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "support/errors.hpp"

namespace symmem::detail {

enum class LogLevel : std::uint8_t {
  off,
  info,   ///< Set-up, its choices, and failures.
  debug,  ///< Also every collective and message.
};

/// "off", "info", "debug", or 0 to 2.
LogLevel parse_log_level(std::string_view text, std::string_view what);

/// One rank's lines on standard error, as many as SYMMEM_LOG asks for.
class Log {
 public:
  /// Says nothing.
  Log() = default;
  /// `speaker` leads every line.
  static Log from_environment(std::string speaker);

  [[nodiscard]] bool wants(LogLevel level) const noexcept { return level <= level_; }

  template <class... Parts>
  void info(const Parts&... parts) const {
    if (wants(LogLevel::info)) write(concat(parts...));
  }
  void write(std::string_view line) const;

 private:
  LogLevel level_ = LogLevel::off;
  std::string speaker_;
};

}  // namespace symmem::detail
