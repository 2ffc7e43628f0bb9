#pragma once

#include <iostream>

#include "support/errors.hpp"

namespace symmem::cli {

inline constexpr int kSuccess = 0;
inline constexpr int kFailure = 1;
inline constexpr int kMisuse = 2;

/// One line on stderr, in one write, so that ranks' lines do not mix.
template <class... Parts>
void say(const Parts&... parts) {
  std::cerr << detail::concat("symmem: ", parts..., '\n');
}

}  // namespace symmem::cli
