#pragma once

#include <string>

#include <symmem/store.hpp>

#include "bootstrap/meeting.hpp"

namespace symmem::detail {

/// A random id that all ranks of the meeting get and no other meeting does, whatever earlier ones
/// left in the store. Throws if the ranks could not reach each other over Unix sockets.
std::string agree_on_job(Store& store, const Meeting& meeting);

}  // namespace symmem::detail
