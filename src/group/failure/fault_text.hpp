#pragma once

#include <span>
#include <string>
#include <string_view>

#include <symmem/device/watch.hpp>
#include <symmem/error.hpp>

#include "bootstrap/team.hpp"
#include "protocol/fifos.hpp"
#include "protocol/operations.hpp"
#include "protocol/signature.hpp"

namespace symmem::detail {

/// The most basic difference, since the later fields follow from the earlier ones.
std::string describe_mismatch(const SignatureFields& mine, int rank, const SignatureFields& theirs,
                              int peer);
/// The same for a message, and the receive that it is for.
Error describe_mismatch(const Envelope& expected, int rank, const Envelope& sent, int peer);

/// What waiting code reported, other than a timeout or a lost peer. The message starts with the
/// operation's name.
Error describe(const device::detail::Fault& fault, const Team& team);
/// The same for a timeout, with all the ranks that were waited for in vain.
Error describe_timeout(const device::detail::Fault& fault, std::span<const int> absent);

/// The error with `action` in front of its message, unless that is there already.
Error prefixed(std::string_view action, const Error& error);

/// Runs `body`, and puts `action` in front of the message of an error that it throws.
template <class Body>
auto naming_errors(std::string_view action, Body body) {
  try {
    return body();
  } catch (const Error& error) {
    throw prefixed(action, error);
  }
}

std::string describe_refused_add(int rank, int peer);

}  // namespace symmem::detail
