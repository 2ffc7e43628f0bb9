#pragma once

#include <memory>

#include <symmem/device/watch.hpp>

namespace symmem::detail {

/// A zeroed Health in host memory that every GPU reaches at the same address. Needs a context to be
/// current.
std::shared_ptr<device::detail::Health> make_pinned_health();

}  // namespace symmem::detail
