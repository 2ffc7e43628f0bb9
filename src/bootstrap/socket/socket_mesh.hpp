#pragma once

#include <memory>
#include <string_view>

#include "bootstrap/meeting.hpp"
#include "bootstrap/transport.hpp"

namespace symmem::detail {

/// Connects this rank to every other over abstract Unix sockets. It no longer listens when this
/// returns, so after one more round the same ranks can meet again under the same key.
std::unique_ptr<Transport> meet_over_sockets(const Meeting& meeting,
                                             std::string_view version = SYMMEM_VERSION);

}  // namespace symmem::detail
