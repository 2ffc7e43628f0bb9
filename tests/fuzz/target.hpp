#pragma once

#include <cstddef>
#include <cstdint>

namespace symmem::testing {

/// An input's first byte picks what reads the rest.
enum class Parser : std::uint8_t { values, launcher, frames, store, tuning, count };

}  // namespace symmem::testing

/// libFuzzer's entry point. A parser may accept or throw symmem::Error; anything else is a fault.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size);
