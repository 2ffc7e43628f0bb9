#include <cstdlib>
#include <limits>

#include "support/ascii.hpp"
#include "support/text.hpp"

namespace symmem::detail {

std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || trim(value).empty()) return std::nullopt;
  return value;
}

std::optional<int> number_in(const char* name, int least) {
  const std::optional<std::string> text = environment(name);
  if (!text) return std::nullopt;
  return static_cast<int>(parse_integer(*text, name, least, std::numeric_limits<int>::max()));
}

}  // namespace symmem::detail
