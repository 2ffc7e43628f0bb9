#include <cstdlib>

#include "support/ascii.hpp"
#include "support/text.hpp"

namespace symmem::detail {

std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || trim(value).empty()) return std::nullopt;
  return value;
}

}  // namespace symmem::detail
