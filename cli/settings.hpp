#pragma once

#include <optional>
#include <string_view>

#include <symmem/types.hpp>

namespace symmem::cli {

/// What the environment variables ask of the library.
struct Settings {
  Backend backend = Backend::automatic;
  std::optional<Duration> timeout = std::nullopt;
  std::string_view simd = {};
};

/// Throws invalid_argument for a bad variable.
Settings read_settings();

/// The backend that is named, available or not; for `automatic` the first usable GPU backend, else
/// the host.
Backend choose_backend(Backend named);

/// Throws `unavailable`, with the reason, unless the backend can be used.
void require_available(Backend backend);

}  // namespace symmem::cli
