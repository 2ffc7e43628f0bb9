#include "bootstrap/launch/exit_notice.hpp"

#include "bootstrap/launch/launcher.hpp"
#include "bootstrap/socket/abstract_socket.hpp"
#include "support/errors.hpp"

namespace symmem::detail {

UniqueFd announce_end(std::string_view job, int rank) {
  try {
    return listen_at(socket_name(concat("ended ", kOwnLauncher, ':', job), rank));
  } catch (const Error&) {
    return {};  // The others then name the rank at their deadline.
  }
}

bool has_ended(std::string_view job, int rank) {
  return static_cast<bool>(connect_to(socket_name(concat("ended ", job), rank)));
}

}  // namespace symmem::detail
