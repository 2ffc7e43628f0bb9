#pragma once

#include <cstdint>

#include <symmem/group.hpp>

namespace symmem::detail {

/// The way into a Group for the library's free functions, and for tests.
struct GroupAccess {
  static GroupState& state(const Group& group) noexcept { return *group.state_; }

  /// Makes every lane look as if it had run that many calls. For all ranks, before any collective.
  static void set_epoch(const Group& group, std::uint64_t epoch);
};

}  // namespace symmem::detail
