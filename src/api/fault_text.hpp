#pragma once

#include <string_view>

#include <symmem/device/watch.hpp>
#include <symmem/error.hpp>

#include "bootstrap/team.hpp"

namespace symmem::detail {

std::string_view name_of(device::Operation operation) noexcept;

/// What waiting code reported, for people. The message starts with the operation's name.
Error describe(const device::detail::Fault& fault, const Team& team);

/// The error with `action` in front of its message, unless that is there already.
Error prefixed(std::string_view action, const Error& error);

}  // namespace symmem::detail
