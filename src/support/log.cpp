#include "support/log.hpp"

#include <array>
#include <cstdio>
#include <optional>
#include <utility>

#include "support/ascii.hpp"
#include "support/text.hpp"

namespace symmem::detail {

LogLevel parse_log_level(std::string_view text, std::string_view what) {
  constexpr std::array kLevelNames = {"off", "info", "debug"};
  const std::string name = to_lower(trim(text));
  for (std::size_t level = 0; level < kLevelNames.size(); ++level) {
    if (name == kLevelNames[level] || name == std::to_string(level)) {
      return static_cast<LogLevel>(level);
    }
  }
  reject(what, ": '", text, "' is not a level; use off, info or debug");
}

Log Log::from_environment(std::string speaker) {
  constexpr const char* kVariable = "SYMMEM_LOG";
  Log log;
  log.level_ = parse_log_level(environment(kVariable).value_or("off"), kVariable);
  log.speaker_ = std::move(speaker);
  return log;
}

void Log::write(std::string_view line) const {
  // In one call, so that the lines of different ranks do not mix.
  std::fputs(concat("symmem [", speaker_, "] ", line, '\n').c_str(), stderr);
}

}  // namespace symmem::detail
