#pragma once

namespace symmem::testing {

/// Whether the program was given --full. Without it, each test takes a few seconds.
inline bool is_full_run = false;

}  // namespace symmem::testing
