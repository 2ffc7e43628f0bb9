#pragma once

#include "cli/requests.hpp"

namespace symmem::cli {

/// Throws invalid_argument for misuse.
Request parse_command_line(int argc, const char* const* argv);

}  // namespace symmem::cli
